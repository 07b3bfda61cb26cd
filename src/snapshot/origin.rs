//! Where a call came from: the caller's labels, and a backtrace.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;

use crate::sync::thread_local;

/// A label, or a function in a backtrace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The label's text, or the function's name.
    pub name: String,
    /// The source file. Empty if it is not known.
    pub file: String,
    /// The line in it, or 0.
    pub line: u32,
}

/// Cheap to take and to keep. Names are looked up only when they are read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    /// Innermost first, like the next.
    labels: Option<Arc<[Frame]>>,
    return_addresses: Option<Arc<[usize]>>,
}

thread_local!(static LABELS: RefCell<Option<Arc<[Frame]>>> = const { RefCell::new(None) });

/// A thread that is exiting has none.
fn labels() -> Option<Arc<[Frame]>> {
    LABELS.try_with(|labels| labels.borrow().clone()).ok().flatten()
}

/// Runs `work` with one more label on this thread.
pub(crate) fn with_label<T>(name: String, place: Option<&Location>, work: impl FnOnce() -> T) -> T {
    /// Puts these labels in force when it is dropped.
    struct Set(Option<Arc<[Frame]>>);

    impl Drop for Set {
        fn drop(&mut self) {
            let _ = LABELS.try_with(|labels| labels.replace(self.0.take()));
        }
    }

    let outer = Set(labels());
    let (file, line) = place.map_or(("", 0), |place| (place.file(), place.line()));
    let label = Frame { name, file: file.into(), line };
    let around = outer.0.iter().flat_map(|labels| labels.iter().cloned());
    drop(Set(Some([label].into_iter().chain(around).collect())));
    work()
}

impl Origin {
    pub fn here(has_backtrace: bool) -> Self {
        Self { labels: labels(), return_addresses: has_backtrace.then(stack::walk) }
    }

    pub fn frames(&self) -> Vec<Frame> {
        self.frames_by(stack::resolve)
    }

    /// Like [`Self::frames`], for many origins: each address is looked up once.
    pub(super) fn frames_with(&self, known: &mut HashMap<usize, Vec<Frame>>) -> Vec<Frame> {
        self.frames_by(|address| {
            known.entry(address).or_insert_with(|| stack::resolve(address)).clone()
        })
    }

    fn frames_by(&self, resolve: impl FnMut(usize) -> Vec<Frame>) -> Vec<Frame> {
        let addresses = self.return_addresses.iter().flat_map(|all| all.iter().copied());
        let is_ours = |frame: &Frame| {
            let path = frame.name.trim_start_matches('<');
            ["backtrace::", "cuvmm::", "core::"].iter().any(|name| path.starts_with(name))
        };
        let labels = self.labels.iter().flat_map(|labels| labels.iter().cloned());
        labels.chain(addresses.flat_map(resolve).skip_while(is_ours)).collect()
    }
}

#[cfg(feature = "backtrace")]
mod stack {
    use super::{Arc, Frame};

    /// Deeper frames are left out.
    const MOST_FRAMES: usize = 128;

    pub fn walk() -> Arc<[usize]> {
        let mut addresses = Vec::new();
        backtrace::trace(|frame| {
            addresses.push(frame.ip().addr());
            addresses.len() < MOST_FRAMES
        });
        addresses.into()
    }

    /// Inlining may put several functions at one address.
    pub fn resolve(address: usize) -> Vec<Frame> {
        let mut frames = Vec::new();
        backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
            frames.extend(symbol.name().map(|name| Frame {
                name: format!("{name:#}"),
                file: symbol.filename().map(|it| it.display().to_string()).unwrap_or_default(),
                line: symbol.lineno().unwrap_or(0),
            }));
        });
        if frames.is_empty() {
            frames.push(Frame { name: format!("{address:#x}"), ..Frame::default() });
        }
        frames
    }
}

/// The setting that would lead here is refused.
#[cfg(not(feature = "backtrace"))]
mod stack {
    use super::{Arc, Frame};

    pub fn walk() -> Arc<[usize]> {
        Arc::default()
    }

    pub fn resolve(_: usize) -> Vec<Frame> {
        Vec::new()
    }
}
