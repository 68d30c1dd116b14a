//! Saves what lets a daemon restart without the control plane. A write that the disk refuses is
//! retried until it succeeds.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::Result;
use modelcache_store::{StateFile, Store};
use modelcache_transfer::task::blocking;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Mutex;

use crate::tasks::Tasks;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct SavedState<T> {
    store: Store,
    file: StateFile,
    /// The latest value, while it is not on disk. The lock is held during a write, so that a retry
    /// never replaces a newer value.
    unsaved: Mutex<Option<Arc<T>>>,
}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> SavedState<T> {
    pub fn start(store: Store, file: StateFile, tasks: &Tasks) -> Arc<Self> {
        let state = Arc::new(Self {
            store,
            file,
            unsaved: Mutex::default(),
        });
        tasks.spawn_until_shutdown(state.clone().retry_periodically());
        state
    }

    /// Returns `None` if the file is missing or unreadable.
    pub async fn load(&self) -> Option<T> {
        let store = self.store.clone();
        let file = self.file;
        blocking(move || store.read_state(file)).await
    }

    /// After an error, the value is saved in the background as soon as the disk takes it.
    pub async fn save(&self, value: Arc<T>) -> Result<()> {
        let mut unsaved = self.unsaved.lock().await;
        *unsaved = Some(value);
        self.write(&mut unsaved).await
    }

    async fn retry_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            let mut unsaved = self.unsaved.lock().await;
            // The caller of `save` has logged the first error.
            let _ = self.write(&mut unsaved).await;
        }
    }

    async fn write(&self, unsaved: &mut Option<Arc<T>>) -> Result<()> {
        let Some(value) = unsaved.clone() else {
            return Ok(());
        };
        let store = self.store.clone();
        let file = self.file;
        blocking(move || store.write_state(file, value.as_ref())).await?;
        *unsaved = None;
        Ok(())
    }
}
