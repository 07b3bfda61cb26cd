//! The pool that a thread's allocations go to, and the label that they get.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::thread::LocalKey;

use crate::allocator::Pool;
use crate::error::{Error, Result};
use crate::sync::locked;

/// What a scope covers, of the thread that begins it.
#[derive(Clone, Copy)]
pub enum Extent {
    /// All of it.
    Thread,
    /// Some of the tasks that take turns on it. The function gives the ids of the running task's
    /// scopes. It is called with no lock held.
    Tasks(fn() -> Vec<u64>),
}

/// It is in force until it is dropped, unless a later one hides it. Scopes end in any order and on
/// any thread, as Python's generators do.
pub struct Scope {
    id: u64,
    table: Arc<Table>,
}

#[derive(Clone)]
enum Effect {
    Pool { device: usize, pool: Weak<Pool>, name: Arc<str> },
    GeneralPools,
    Label(String),
}

/// One thread's scopes of one kind.
#[derive(Default)]
struct Table {
    /// Lets a thread that has none skip the lock.
    count: AtomicUsize,
    open: Mutex<Open>,
}

/// By id, so the latest is last.
#[derive(Default)]
struct Open {
    of_thread: BTreeMap<u64, Effect>,
    of_tasks: BTreeMap<u64, Effect>,
    ask_task: Option<fn() -> Vec<u64>>,
}

thread_local! {
    static POOLS: Arc<Table> = Arc::default();
    static LABELS: Arc<Table> = Arc::default();
}

/// Until a thread chooses a pool, none need look at its own.
static HAS_POOLS: AtomicBool = AtomicBool::new(false);

/// A number that is never 0, and above all that were given before.
pub fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// A thread that is exiting can begin none.
impl Scope {
    /// Sends the allocations on the pool's device to the pool, which it doesn't keep alive. With no
    /// pool, it sends those of every device to the general pools.
    pub fn of_pool(pool: Option<&Arc<Pool>>, extent: Extent) -> Option<Self> {
        HAS_POOLS.store(true, Relaxed);
        let effect = pool.map_or(Effect::GeneralPools, |pool| Effect::Pool {
            device: pool.allocator().device(),
            pool: Arc::downgrade(pool),
            name: pool.name().into(),
        });
        Self::begin(&POOLS, effect, extent)
    }

    /// Names allocations and frees in the history.
    pub fn of_label(label: String, extent: Extent) -> Option<Self> {
        Self::begin(&LABELS, Effect::Label(label), extent)
    }

    /// It is from [`new_id`].
    pub fn id(&self) -> u64 {
        self.id
    }

    fn begin(kind: &'static LocalKey<Arc<Table>>, effect: Effect, extent: Extent) -> Option<Self> {
        let (id, table) = (new_id(), kind.try_with(Arc::clone).ok()?);
        let mut open = locked(&table.open);
        if let Extent::Tasks(ask) = extent {
            open.ask_task = Some(ask);
            open.of_tasks.insert(id, effect);
        } else {
            open.of_thread.insert(id, effect);
        }
        drop(open);
        table.count.fetch_add(1, Relaxed);
        Some(Self { id, table })
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let mut open = locked(&self.table.open);
        open.of_thread.remove(&self.id);
        open.of_tasks.remove(&self.id);
        self.table.count.fetch_sub(1, Relaxed);
    }
}

/// If not, this thread's allocations go to the general pools.
#[inline]
pub(super) fn may_have_pool() -> bool {
    #[inline(never)]
    fn has_own() -> bool {
        POOLS.try_with(|table| table.count.load(Relaxed) > 0) == Ok(true)
    }
    HAS_POOLS.load(Relaxed) && has_own()
}

/// `None` for the general pools.
#[cold]
pub(super) fn current_pool(on: usize) -> Result<Option<Arc<Pool>>> {
    let applies = |it: &Effect| !matches!(*it, Effect::Pool { device, .. } if device != on);
    let Some(Effect::Pool { pool, name, .. }) = latest(&POOLS, applies) else { return Ok(None) };
    let closed = || Error::Pool { name: name.to_string(), problem: "has been closed".into() };
    pool.upgrade().ok_or_else(closed).map(Some)
}

#[cold]
pub(super) fn current_label() -> Option<String> {
    if let Effect::Label(label) = latest(&LABELS, |_| true)? { Some(label) } else { None }
}

fn latest(
    kind: &'static LocalKey<Arc<Table>>,
    applies: impl Fn(&Effect) -> bool,
) -> Option<Effect> {
    let table = kind.try_with(Arc::clone).ok()?;
    let mut open = locked(&table.open);
    let of_thread = open.of_thread.iter().rfind(|(_, effect)| applies(effect));
    let of_thread = of_thread.map(|(&id, effect)| (id, effect.clone()));
    let oldest = of_thread.as_ref().map_or(0, |&(id, _)| id);

    // Asking may be slow, so it is done only if a task's scope could be the answer.
    let mut ids = Vec::new();
    if let Some(ask) = open.ask_task
        && open.of_tasks.range(oldest..).any(|(_, effect)| applies(effect))
    {
        drop(open);
        (ids, open) = (ask(), locked(&table.open));
    }
    let of_task = ids.into_iter().filter_map(|id| Some((id, open.of_tasks.get(&id)?.clone())));
    let all = of_task.filter(|(_, effect)| applies(effect)).chain(of_thread);
    all.max_by_key(|&(id, _)| id).map(|(_, effect)| effect)
}
