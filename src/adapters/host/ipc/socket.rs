//! Messages with descriptors, over Unix sockets that only the same user can use.
//!
//! The sockets' names are abstract, so a process that dies leaves no file behind.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use rustix::{cmsg_space, process, rand};

use super::forks::Uninherited;

/// In one message. A process can often have only 1,024 open.
pub(super) const MOST_DESCRIPTORS: usize = 64;
const LONGEST_MESSAGE: usize = 4096;
const CONTROL_BYTES: usize = cmsg_space!(ScmRights(MOST_DESCRIPTORS));
/// How long the side that connects waits for the other.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Listener(Uninherited);

/// Its other end is of this user.
pub(super) struct Socket(Uninherited);

pub(super) struct Message {
    pub text: String,
    /// `None` if this process has no room for more.
    pub descriptors: Option<Vec<OwnedFd>>,
}

pub(super) fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // So few bytes come whole.
    retry_on_intr(|| rand::getrandom(&mut bytes, rand::GetRandomFlags::empty()))?;
    Ok(u128::from_ne_bytes(bytes))
}

impl Listener {
    pub fn bind(name: u128) -> io::Result<Self> {
        let socket = open()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// `None` once it has been shut.
    pub fn accept(&self) -> io::Result<Option<Socket>> {
        match retry_on_intr(|| net::accept_with(&self.0, SocketFlags::CLOEXEC)) {
            Err(rustix::io::Errno::INVAL) => Ok(None),
            accepted => Socket::of_this_user(Uninherited::new(accepted?)).map(Some),
        }
    }

    pub fn shut(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

impl Socket {
    pub fn connect(name: u128) -> io::Result<Self> {
        let (socket, address) = (open()?, address(name)?);
        for direction in [Timeout::Send, Timeout::Recv] {
            sockopt::set_socket_timeout(&socket, direction, Some(PATIENCE))?;
        }
        retry_on_intr(|| net::connect(&socket, &address))?;
        Self::of_this_user(socket)
    }

    pub fn send(&self, text: &str, descriptors: &[OwnedFd]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let borrowed = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&borrowed));
        let data = [IoSlice::new(text.as_bytes())];
        retry_on_intr(|| net::sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub fn receive(&self) -> io::Result<Message> {
        let (mut bytes, mut space) = ([0; LONGEST_MESSAGE], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut data = [IoSliceMut::new(&mut bytes)];
        let received = retry_on_intr(|| {
            net::recvmsg(&self.0, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        if received.bytes == 0 {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        Ok(Message {
            text: String::from_utf8_lossy(&bytes[..received.bytes]).into_owned(),
            descriptors: (!received.flags.contains(ReturnFlags::CTRUNC)).then_some(descriptors),
        })
    }

    fn of_this_user(socket: Uninherited) -> io::Result<Self> {
        if sockopt::socket_peercred(&socket)?.uid != process::geteuid() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's"));
        }
        Ok(Self(socket))
    }
}

fn open() -> io::Result<Uninherited> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    Ok(Uninherited::new(socket))
}

fn address(name: u128) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("cuvmm-{name:032x}").as_bytes())?)
}
