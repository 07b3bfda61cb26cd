//! Which streams' work an access to a buffer must come after: many readers, or one writer.

use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Read,
    Write,
}

/// `P` names a stream. The writer is after every earlier access, and each reader after the writer.
pub(super) struct Order<P> {
    writer: P,
    readers: SmallVec<[P; 1]>,
    /// The stream that launches the graphs that have the buffer, and the most that they do to it.
    /// Launches are not seen, so one may always just have been queued.
    graphs: Option<(P, Access)>,
    /// An access is noted before it is queued, and one to another part may come in between. So in a
    /// buffer that has been split no access vouches for another: `readers` keeps every stream.
    is_split: bool,
}

impl<P: Copy + Eq> Order<P> {
    /// The memory's last user may still have work on `home`, which counts as a write.
    pub fn new(home: P) -> Self {
        Self { writer: home, readers: SmallVec::new(), graphs: None, is_split: false }
    }

    pub fn split(&mut self) {
        self.is_split = true;
    }

    /// The streams whose work an access may clash with.
    pub fn clashing(&self, access: Access) -> SmallVec<[P; 2]> {
        self.clashing_for(access, false)
    }

    /// Those of them that `user` must wait for.
    pub fn ahead_of(&self, user: P, access: Access) -> SmallVec<[P; 2]> {
        let mut ahead = self.clashing_for(access, self.readers.contains(&user));
        ahead.retain(|&mut other| other != user);
        ahead
    }

    fn clashing_for(&self, access: Access, has_read: bool) -> SmallVec<[P; 2]> {
        let mut clashing = SmallVec::new();
        let access = if self.is_split { Access::Write } else { access };
        // The writer may have read since, which a write must wait for too.
        if access == Access::Write || !has_read {
            clashing.push(self.writer);
        }
        if access == Access::Write {
            clashing.extend_from_slice(&self.readers);
        }
        if let Some((launcher, theirs)) = self.graphs
            && access.max(theirs) == Access::Write
            && !clashing.contains(&launcher)
        {
            clashing.push(launcher);
        }
        clashing
    }

    /// `user` has waited for the streams [ahead of](Self::ahead_of) it.
    pub fn note(&mut self, user: P, access: Access) {
        if access == Access::Write && !self.is_split {
            self.writer = user;
            self.readers.clear();
        } else if user != self.writer && !self.readers.contains(&user) {
            self.readers.push(user);
        }
    }

    pub fn note_graph(&mut self, launcher: P, access: Access) {
        self.graphs = Some((launcher, self.graphs.map_or(access, |(_, old)| old.max(access))));
    }

    /// Puts `heir` in the place of the chosen readers, if there are more than `most` of them. It
    /// must be a stream that waits for all of those by itself.
    pub fn merge_readers(&mut self, most: usize, is_chosen: impl Fn(P) -> bool, heir: P) {
        if self.readers.iter().filter(|&&reader| is_chosen(reader)).count() > most {
            self.readers.retain(|&mut reader| !is_chosen(reader));
            self.note(heir, Access::Read);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    fn access(order: &mut Order<char>, user: char, access: Access) -> String {
        let ahead = order.ahead_of(user, access);
        order.note(user, access);
        ahead.into_iter().collect()
    }

    #[test]
    fn readers_wait_once_for_the_writer_and_a_writer_for_them_all() {
        let mut order = Order::new('a');
        let script = [
            ('a', Write, ""),
            ('b', Read, "a"),
            ('b', Read, ""),
            ('c', Read, "a"),
            ('a', Read, ""),
            ('a', Write, "bc"),
            ('b', Read, "a"),
            ('c', Write, "ab"),
            ('a', Read, "c"),
        ];
        for (user, kind, ahead) in script {
            assert_eq!(access(&mut order, user, kind), ahead, "{user} {kind:?}");
        }
    }

    #[test]
    fn a_writer_that_has_read_still_waits_for_the_first_writers_later_reads() {
        let mut order = Order::new('a');
        assert_eq!(access(&mut order, 'b', Read), "a");
        assert_eq!(access(&mut order, 'a', Read), "");
        assert_eq!(access(&mut order, 'b', Write), "a");
    }

    #[test]
    fn a_graph_is_waited_for_at_each_access_that_could_clash_with_it() {
        let mut order = Order::new('a');
        order.note_graph('a', Read);
        assert_eq!(
            [Read, Read, Write, Write].map(|it| access(&mut order, 'b', it)),
            ["a", "", "a", "a"]
        );
        order.note_graph('a', Write);
        order.note_graph('a', Read);
        assert_eq!([Read, Read].map(|it| access(&mut order, 'b', it)), ["a", "a"]);
    }

    #[test]
    fn after_a_split_each_access_waits_for_every_other_stream() {
        let mut order = Order::new('a');
        order.split();
        let script = [('b', Write), ('c', Read), ('c', Read), ('c', Write), ('a', Read)];
        let ahead = script.map(|(user, kind)| access(&mut order, user, kind));
        assert_eq!(ahead, ["a", "ab", "ab", "ab", "bc"]);
    }

    #[test]
    fn merged_readers_are_waited_for_through_their_heir() {
        let mut order = Order::new('a');
        for reader in "b12".chars() {
            order.note(reader, Read);
            order.merge_readers(2, char::is_numeric, 'h');
        }
        assert_eq!(String::from_iter(order.ahead_of('a', Write)), "b12");
        order.note('3', Read);
        order.merge_readers(2, char::is_numeric, 'h');
        assert_eq!(access(&mut order, 'a', Write), "bh");
    }
}
