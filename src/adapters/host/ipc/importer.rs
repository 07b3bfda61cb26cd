//! The side that maps another process's blocks.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use super::handle::Handle;
use super::socket::{MOST_DESCRIPTORS, Message, PATIENCE, Socket};
use crate::adapters::host::devices::Devices;
use crate::adapters::host::hosted::Hosted;
use crate::allocator::{Import, ImportedChunks};
use crate::error::{Error, Result};
use crate::sync::locked;

/// The blocks that this process has leased. A lease ends only after its block has been unmapped.
#[derive(Default)]
pub struct Importer {
    /// By the socket's name. Each lasts as long as its leases.
    connections: Mutex<BTreeMap<u128, Weak<Connection>>>,
    /// By address.
    open: Mutex<BTreeMap<u64, Leased>>,
    /// Those that were closed during a capture, when their work could not be waited for.
    closing: Mutex<Vec<Leased>>,
}

struct Leased {
    import: Import,
    _lease: Lease,
}

struct Lease {
    connection: Arc<Connection>,
    serial: u64,
}

/// With the serial number of the last request. No lock of an allocator's may be held during one: the
/// other process may be importing from this.
struct Connection(Mutex<(Socket, u64)>);

impl Importer {
    /// None is leased.
    pub const fn new() -> Self {
        Self {
            connections: Mutex::new(BTreeMap::new()),
            open: Mutex::new(BTreeMap::new()),
            closing: Mutex::new(Vec::new()),
        }
    }

    /// Maps the block with this handle, which is on the allocator's device, and gives its address.
    pub fn open(&self, allocator: &Hosted, handle: &str) -> Result<u64> {
        let Handle { socket, secret, receipt } = Handle::parse(handle)?;
        let connection = self.connect(socket).map_err(unreachable)?;
        let (serial, answer) = connection.ask(&format!("lease {secret:x} {receipt}"));
        // Even with no answer, the exporter may yet grant it.
        let lease = Lease { connection, serial };
        let (start, mut sizes, mut chunks) =
            (answer?.0, Vec::new(), ImportedChunks::new(allocator));
        for first in (0..).step_by(MOST_DESCRIPTORS) {
            let (text, descriptors) = lease.connection.ask(&format!("chunks {serial} {first}")).1?;
            chunks.add(&Vec::from_iter(descriptors.iter().map(AsFd::as_fd)))?;
            sizes.extend(Some(text).filter(|it| !it.is_empty()));
            if descriptors.len() < MOST_DESCRIPTORS {
                break;
            }
        }
        let import =
            chunks.map(&(start + &sizes.join(",")).parse()?, &allocator.default_stream())?;
        let address = import.address();
        locked(&self.open).insert(address, Leased { import, _lease: lease });
        Ok(address)
    }

    /// Gives back the block at the address, if there is one, and those that were put off.
    ///
    /// That waits for a block's whole device, and for the known streams of the others. A capture puts
    /// it off.
    pub fn close(&self, devices: &Devices, address: u64) {
        let mut closing = std::mem::take(&mut *locked(&self.closing));
        closing.extend(locked(&self.open).remove(&address));
        closing.retain(|it| !matches!(devices.wait_for_all(it.import.device()), Ok(true)));
        locked(&self.closing).append(&mut closing);
    }

    fn connect(&self, name: u128) -> io::Result<Arc<Connection>> {
        let known = locked(&self.connections).get(&name).and_then(Weak::upgrade);
        if let Some(connection) = known {
            return Ok(connection);
        }
        let connection = Arc::new(Connection(Mutex::new((Socket::connect(name)?, 0))));
        let mut all = locked(&self.connections);
        all.retain(|_, it| it.strong_count() > 0);
        all.insert(name, Arc::downgrade(&connection));
        Ok(connection)
    }
}

impl Connection {
    /// Gives the request's serial number too.
    fn ask(&self, request: &str) -> (u64, Result<(String, Vec<OwnedFd>)>) {
        let (socket, serial) = &mut *locked(&self.0);
        *serial += 1;
        let answer = exchange(socket, &format!("{serial} "), request).map_err(unreachable);
        (*serial, answer.and_then(read))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // An exporter that has died needs no word.
        let _ = self.connection.ask(&format!("release {}", self.serial));
    }
}

fn exchange(socket: &Socket, serial: &str, request: &str) -> io::Result<Message> {
    socket.send(&format!("{serial}{request}"), &[])?;
    loop {
        // Others are late answers to requests that were given up.
        let message = socket.receive()?;
        if let Some(text) = message.text.strip_prefix(serial) {
            return Ok(Message { text: text.into(), ..message });
        }
    }
}

fn read(Message { text, descriptors }: Message) -> Result<(String, Vec<OwnedFd>)> {
    let problem = match (text.split_once(' '), descriptors) {
        (Some(("ok", text)), Some(descriptors)) => return Ok((text.into(), descriptors)),
        (_, None) => "this process has too many open files: raise `ulimit -n`",
        (words, _) => words.unwrap_or_default().1,
    };
    Err(Error::InvalidExport(problem.into()))
}

fn unreachable(error: io::Error) -> Error {
    let problem = match error.kind() {
        ErrorKind::ConnectionRefused => "has exited, or is in another network namespace".into(),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => "has exited".into(),
        ErrorKind::WouldBlock => format!("has not answered for {PATIENCE:?}"),
        _ => format!("can't be reached: {error}"),
    };
    Error::InvalidExport(format!("the process that has its block {problem}"))
}
