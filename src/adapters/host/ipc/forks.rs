//! Keeping sockets out of the children of forks. A child's copy would hide its parent's death from the
//! other end.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use crate::driver::cuda::call_in_children;

const VACANT: i32 = -1;

/// A child can take no lock. A socket that finds no place here is inherited.
static OPEN: [AtomicI32; 1024] = [const { AtomicI32::new(VACANT) }; 1024];

/// It is closed in a child, which must neither use nor drop it.
pub(super) struct Uninherited(OwnedFd, Option<&'static AtomicI32>);

impl Uninherited {
    pub fn new(socket: OwnedFd) -> Self {
        static WATCHING: Once = Once::new();
        WATCHING.call_once(|| call_in_children(close_all));
        let take = |it: &&AtomicI32| {
            it.compare_exchange(VACANT, socket.as_raw_fd(), SeqCst, SeqCst).is_ok()
        };
        let place = OPEN.iter().find(take);
        Self(socket, place)
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        self.1.inspect(|place| place.store(VACANT, SeqCst));
    }
}

#[allow(unsafe_code)]
extern "C" fn close_all() {
    for socket in OPEN.iter().map(|it| it.swap(VACANT, SeqCst)).filter(|&it| it != VACANT) {
        // SAFETY: a socket is listed only while it is open, and a child never touches its owner.
        unsafe { rustix::io::close(socket) };
    }
}
