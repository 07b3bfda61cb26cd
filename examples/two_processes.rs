//! Exports a buffer over a Unix socket to a child process, which reads it and writes it.

#![allow(unsafe_code)]

use std::error::Error;

#[cfg(unix)]
fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().nth(1).is_some() { unix::import() } else { unix::export() }
}

#[cfg(not(unix))]
fn main() -> Result<(), Box<dyn Error>> {
    Err("sharing needs Unix".into())
}

#[cfg(unix)]
mod unix {
    use std::io::{self, IoSlice, IoSliceMut};
    use std::mem::MaybeUninit;
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    use cudarc::driver::{CudaContext, result};
    use cuvmm::Allocator;
    use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

    use super::Error;

    /// For the most descriptors that one message takes.
    const ROOM: usize = rustix::cmsg_space!(ScmRights(253));
    const WORDS: u32 = 16 << 20;

    pub fn export() -> Result<(), Box<dyn Error>> {
        let stream = CudaContext::new(0)?.new_stream()?;
        let pool = Allocator::new(0)?.pool("shared").exportable(true).build()?;
        let buffer = pool.on(&stream)?.clone_htod(&Vec::from_iter(0..WORDS))?;
        stream.synchronize()?;

        let (export, (ours, theirs)) = (buffer.export()?, UnixDatagram::pair()?);
        let (descriptors, mut room) = (export.descriptors(), [MaybeUninit::uninit(); ROOM]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let text = [IoSlice::new(export.description().as_bytes())];
        net::sendmsg(ours, &text, &mut control, SendFlags::empty())?;

        let mut child = Command::new(std::env::current_exe()?);
        assert!(child.arg("child").stdin(OwnedFd::from(theirs)).status()?.success());
        assert!(stream.clone_dtoh(&buffer)?.into_iter().eq((0..WORDS).rev()));
        println!("the child has reversed {}", export.description());
        Ok(())
    }

    pub fn import() -> Result<(), Box<dyn Error>> {
        let (mut text, mut room) = ([0; 4096], [MaybeUninit::uninit(); ROOM]);
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let parts = &mut [IoSliceMut::new(&mut text)];
        let len = net::recvmsg(io::stdin(), parts, &mut control, RecvFlags::empty())?.bytes;
        let Some(RecvAncillaryMessage::ScmRights(received)) = control.drain().next() else {
            return Err("no descriptors came".into());
        };
        let received = Vec::from_iter(received);
        let descriptors = Vec::from_iter(received.iter().map(AsFd::as_fd));

        let (_context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let import = allocator.import(
            str::from_utf8(&text[..len])?,
            &descriptors,
            &allocator.default_stream(),
        )?;
        let mut words = vec![0u32; import.len() / 4];
        // SAFETY: here and below, the import has that many words, and the parent is waiting.
        unsafe { result::memcpy_dtoh_sync(&mut words, import.address()) }?;
        words.reverse();
        // SAFETY: as above.
        unsafe { result::memcpy_htod_sync(import.address(), &words) }?;
        Ok(result::ctx::synchronize()?)
    }
}
