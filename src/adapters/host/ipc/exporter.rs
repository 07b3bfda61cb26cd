//! The side that owns the blocks.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use super::handle::Handle;
use super::socket::{self, Listener, MOST_DESCRIPTORS, Socket};
use crate::adapters::host::hosted::Hosted;
use crate::allocator::{Allocator, ExportHold};
use crate::description::Description;
use crate::error::{Error, Result};
use crate::sync::locked;
use crate::units::Address;

/// After a connection that failed, as all do while the process is out of descriptors.
const PAUSE: Duration = Duration::from_millis(10);

/// Serves importers on threads of its own. An offer costs nothing until it is taken up, and ends with
/// its block's free. A lease holds the block, freed or not.
pub struct Exporter {
    name: u128,
    listener: Arc<Listener>,
    shared: Arc<Shared>,
}

struct Shared {
    offers: Mutex<Offers>,
    on_death: Box<dyn Fn(&str) + Send + Sync>,
}

/// An address has one secret at a time. It is good while the block there is marked as offered.
#[derive(Default)]
struct Offers {
    by_secret: HashMap<u128, (Allocator, Address)>,
    by_address: HashMap<Address, u128>,
    /// How many were good when the others were last taken out.
    last_count: usize,
}

/// Each with its receipt, by the serial number of its request.
type Leases = HashMap<String, (ExportHold, String)>;

impl Exporter {
    /// Starts to listen. `on_death` gets the receipt of each lease that an importer never released.
    pub fn start(on_death: impl Fn(&str) + Send + Sync + 'static) -> Result<Self> {
        let start = || {
            let name = socket::random()?;
            let listener = Arc::new(Listener::bind(name)?);
            let shared =
                Arc::new(Shared { offers: Mutex::default(), on_death: Box::new(on_death) });
            let both = (listener.clone(), shared.clone());
            spawn(move || accept_all(&both.0, &both.1))?;
            Ok(Self { name, listener, shared })
        };
        start().map_err(unable)
    }

    /// The handle of the live block that starts at the address, which is the same each time. `None`
    /// if there is no such block.
    pub fn offer(&self, owner: &Hosted, address: u64) -> Result<Option<String>> {
        let (address, mut offers) = (Address(address), locked(&self.shared.offers));
        let is_offered = owner.lock().addresses.find_offered(address).is_some();
        let secret = match offers.by_address.get(&address) {
            Some(&secret) if is_offered => secret,
            _ => {
                let (secret, mut heap) = (socket::random().map_err(unable)?, owner.lock());
                let Some(id) = heap.addresses.find(address) else { return Ok(None) };
                heap.addresses.mark_offered(id);
                offers.remove(address);
                // What can't be exported is refused here, and not in the importer.
                drop(owner.hold_for_export(heap, id)?);
                offers.insert(secret, owner, address);
                secret
            }
        };
        Ok(Some(Handle { socket: self.name, secret, receipt: "" }.to_string()))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.listener.shut();
        *locked(&self.shared.offers) = Offers::default();
    }
}

impl Offers {
    fn insert(&mut self, secret: u128, owner: &Allocator, address: Address) {
        if self.by_secret.len() > 2 * self.last_count {
            self.by_secret
                .retain(|_, (owner, at)| owner.lock().addresses.find_offered(*at).is_some());
            self.by_address.retain(|_, secret| self.by_secret.contains_key(secret));
            self.last_count = self.by_secret.len();
        }
        self.by_secret.insert(secret, (owner.clone(), address));
        self.by_address.insert(address, secret);
    }

    fn remove(&mut self, address: Address) {
        self.by_address.remove(&address).map(|secret| self.by_secret.remove(&secret));
    }

    fn lease(&self, secret: &str) -> Result<ExportHold, String> {
        const GONE: &str = "its block has been freed, or its handle is wrong";
        let secret = u128::from_str_radix(secret, 16).map_err(|_| GONE)?;
        let (owner, address) = self.by_secret.get(&secret).ok_or(GONE)?;
        let heap = owner.lock();
        let id = heap.addresses.find_offered(*address).ok_or(GONE)?;
        owner.hold_for_export(heap, id).map_err(|error| error.to_string())
    }
}

fn accept_all(listener: &Listener, shared: &Arc<Shared>) {
    while let Some(accepted) = listener.accept().transpose() {
        let shared = shared.clone();
        if accepted.and_then(|socket| spawn(move || serve(&socket, &shared))).is_err() {
            thread::sleep(PAUSE);
        }
    }
}

/// Only the connection's end ends its leases: the importer may be using their memory.
fn serve(socket: &Socket, shared: &Shared) {
    let mut leases = Leases::new();
    while let Ok(request) = socket.receive() {
        let (serial, request) = request.text.split_once(' ').unwrap_or_default();
        let sent = answer(serial, request, &mut leases, shared).and_then(|(text, descriptors)| {
            socket.send(&format!("{serial} ok {text}"), &descriptors).map_err(|it| it.to_string())
        });
        let _ = sent.or_else(|why| socket.send(&format!("{serial} error {why}"), &[]));
    }
    for (hold, receipt) in leases.into_values() {
        drop(hold);
        (shared.on_death)(&receipt);
    }
}

fn answer(
    serial: &str,
    request: &str,
    leases: &mut Leases,
    shared: &Shared,
) -> Result<(String, Vec<OwnedFd>), String> {
    const UNKNOWN: &str = "the two processes have different versions of cuvmm";
    match Vec::from_iter(request.splitn(3, ' '))[..] {
        ["lease", secret, receipt] => {
            let hold = locked(&shared.offers).lease(secret)?;
            let start = Description { chunks: Vec::new(), ..hold.description }.to_string();
            leases.insert(serial.into(), (hold, receipt.into()));
            Ok((start, Vec::new()))
        }
        ["chunks", lease, first] => {
            let ((hold, _), first) = leases.get(lease).zip(first.parse().ok()).ok_or(UNKNOWN)?;
            let sizes = hold.description.chunks.iter().skip(first).take(MOST_DESCRIPTORS);
            let sizes = Vec::from_iter(sizes.map(usize::to_string));
            let descriptors = hold.descriptors(first..first + sizes.len());
            Ok((sizes.join(","), descriptors.map_err(|error| error.to_string())?))
        }
        ["release", lease] => {
            leases.remove(lease);
            Ok(Default::default())
        }
        _ => Err(UNKNOWN.into()),
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("cuvmm-ipc".into()).spawn(work).map(drop)
}

fn unable(error: io::Error) -> Error {
    Error::Unsupported(format!("no block can be offered to other processes: {error}"))
}
