//! Saves what lets a daemon restart without the control plane. A write that the disk refuses is
//! retried until it succeeds, and a file that is lost or changed is written again.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Desired, Result};
use modelcache_store::{Store, state::Written};
use modelcache_transfer::task::blocking;
use tokio::sync::Mutex;

use crate::tasks::Tasks;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// A value that has a file in the cache folder. Both functions block.
pub trait Stored: Sized + Send + Sync + 'static {
    /// Returns `None` if the file is missing or damaged.
    fn read(store: &Store) -> Result<Option<Self>>;

    /// `earlier` is the value that was last written, with what that write left.
    fn write(&self, store: &Store, earlier: Option<(&Self, &Written)>) -> Result<Written>;
}

impl Stored for Desired {
    fn read(store: &Store) -> Result<Option<Self>> {
        store.read_assignments()
    }

    fn write(&self, store: &Store, earlier: Option<(&Self, &Written)>) -> Result<Written> {
        store.write_assignments(self, earlier)
    }
}

pub struct SavedState<T> {
    store: Store,
    /// The lock is held during a write, so that a retry never replaces a newer value.
    state: Mutex<State<T>>,
}

struct State<T> {
    latest: Option<Arc<T>>,
    on_disk: Option<(Arc<T>, Written)>,
}

impl<T: Stored> SavedState<T> {
    pub fn start(store: Store, tasks: &Tasks) -> Arc<Self> {
        let state = Arc::new(Self {
            store,
            state: Mutex::new(State {
                latest: None,
                on_disk: None,
            }),
        });
        tasks.spawn_until_shutdown(state.clone().check_periodically());
        state
    }

    /// Returns `None` if the file is missing or unreadable.
    pub async fn load(&self) -> Option<Arc<T>> {
        let store = self.store.clone();
        let read = blocking(move || T::read(&store)).await;
        let value = Arc::new(read.inspect_err(|error| tracing::warn!("{error}")).ok()??);
        self.state.lock().await.latest = Some(value.clone());
        Some(value)
    }

    /// After an error, the value is saved in the background as soon as the disk takes it.
    pub async fn save(&self, value: Arc<T>) -> Result<()> {
        let mut state = self.state.lock().await;
        state.latest = Some(value);
        self.write(&mut state).await
    }

    /// Writes the whole value, so that release 0.1.0 can read it too.
    pub async fn save_whole(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        state.on_disk = None;
        self.write(&mut state).await
    }

    async fn check_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let mut state = self.state.lock().await;
            // The caller of `save` has logged the first error.
            let _ = self.write(&mut state).await;
        }
    }

    /// Does nothing if the disk has the latest value.
    async fn write(&self, state: &mut State<T>) -> Result<()> {
        let Some(latest) = state.latest.clone() else {
            return Ok(());
        };
        let store = self.store.clone();
        let on_disk = state.on_disk.take();
        let write = move || -> Result<_> {
            let written = match &on_disk {
                Some((value, written)) if Arc::ptr_eq(value, &latest) && written.is_intact() => {
                    written.clone()
                }
                Some((value, written)) => latest.write(&store, Some((value, written)))?,
                None => latest.write(&store, None)?,
            };
            Ok((latest, written))
        };
        state.on_disk = Some(blocking(write).await?);
        Ok(())
    }
}
