//! What the downloads under way are about to store. Eviction spares it, and a namespace's limit counts it.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Digest, Error, InUse, ModelKey, Pin, PinId, Reason, Result, Seal, human};

use super::{Node, copy::Copy};
use crate::{eviction::Holds, store::Store};

/// Fetch keys, each with its size.
pub type Files = Vec<(Digest, u64)>;

/// The seal knows the sizes that the origin did not give.
pub fn files_of(pin: &Pin, seal: Option<&Seal>) -> Files {
    let size = |index: usize| pin.files()[index].size.or_else(|| Some(seal?.files.get(index)?.size)).unwrap_or(0);
    let files: HashMap<_, _> =
        pin.files().iter().enumerate().map(|(index, it)| (pin.fetch_key(it).0, size(index))).collect();
    files.into_iter().collect()
}

#[derive(Default)]
pub struct Bookings {
    open: Mutex<HashMap<(ModelKey, PinId), (SystemTime, Files)>>,
    /// Two downloads must not both count on a namespace's last room.
    admitting: tokio::sync::Mutex<()>,
}

pub struct Booking<'a> {
    node: &'a Node,
    id: (ModelKey, PinId),
    was_refused: AtomicBool,
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.node.bookings.open.lock().unwrap().remove(&self.id);
    }
}

impl Node {
    pub(super) fn begin_booking(&self, copy: &Copy) -> Booking<'_> {
        // A file's date comes from a coarser clock than ours.
        let (id, since) = ((copy.key.clone(), copy.pin), SystemTime::now() - Duration::from_millis(20));
        self.bookings.open.lock().unwrap().insert(id.clone(), (since, Vec::new()));
        Booking { node: self, id, was_refused: false.into() }
    }

    /// It blocks.
    pub(super) fn holds(&self, store: &Store, in_use: Option<InUse>) -> Holds {
        let open: Vec<_> = self.bookings.open.lock().unwrap().values().cloned().collect();
        let keys = open.iter().flat_map(|(_, files)| files).map(|(key, _)| *key);
        Holds {
            booked: keys.flat_map(|key| store.led_to(key).map(|it| it.sha256).into_iter().chain([key])).collect(),
            busy_since: open.iter().map(|(since, _)| *since).min(),
            ..Holds::new(self.view().desired.clone(), in_use)
        }
    }
}

impl Booking<'_> {
    /// No eviction would help, since evictable files do not count against a namespace.
    pub fn was_refused(&self) -> bool {
        self.was_refused.load(Relaxed)
    }

    /// Fails if the files would take their namespace beyond its limit.
    pub async fn set(&self, files: Files) -> Result<()> {
        let (node, namespace) = (self.node, self.id.0.namespace.clone());
        let _admitting = node.bookings.admitting.lock().await;
        if let Some(limit) = node.transfers.store.budget().per_namespace {
            let others: Files = {
                let open = node.bookings.open.lock().unwrap();
                let others = open.iter().filter(|(id, _)| id.0.namespace == namespace && **id != self.id);
                others.flat_map(|(_, (_, files))| files.clone()).collect()
            };
            let holds = Holds::new(node.view().desired.clone(), node.mounted());
            let own = files.clone();
            let checking = node.with_store(move |store| {
                let (inventory, limit) = (store.inventory()?, limit.of(store.capacity()?.total_bytes));
                let kept = inventory
                    .revisions
                    .iter()
                    .filter(|it| it.shelf.namespace() == namespace.as_str() && holds.keeps(it));
                let stored =
                    kept.flat_map(|it| &it.files).filter_map(|file| Some((*file, inventory.blobs.get(file)?.bytes)));
                let by_content = |(key, size): (Digest, u64)| (store.led_to(key).map_or(key, |it| it.sha256), size);
                let mut counted: HashMap<_, _> = stored.chain(others.into_iter().map(by_content)).collect();
                let used: u64 = counted.values().sum();
                counted.extend(own.into_iter().map(by_content));
                let (needed, room) = (counted.values().sum::<u64>().saturating_sub(used), limit.saturating_sub(used));
                let message = format!(
                    "{} is needed, but the limit of namespace {namespace} leaves {}, with {} taken; remove one of its \
                     models, or have an admin raise perNamespaceLimit",
                    human(needed),
                    human(room),
                    human(used)
                );
                if needed > room { Err(Error::new(Reason::NoSpace, message)) } else { Ok(()) }
            });
            checking.await.inspect_err(|_| self.was_refused.store(true, Relaxed))?;
        }
        node.bookings.open.lock().unwrap().entry(self.id.clone()).and_modify(|(_, booked)| *booked = files);
        Ok(())
    }
}
