//! Saves what lets a daemon restart with no control plane. What the disk refuses is tried again until it is saved.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Desired, Result};

use super::{Node, passport::Stored};

const RETRY_EVERY: Duration = Duration::from_secs(5);

/// The latest version of each file, if it is not on disk yet.
#[derive(Default)]
pub(super) struct Unsaved {
    desired: Option<Arc<Desired>>,
    passport: Option<Arc<Stored>>,
}

impl Node {
    pub(super) async fn save_desired(&self, desired: Desired) {
        let mut unsaved = self.unsaved.lock().await;
        unsaved.desired = Some(Arc::new(desired));
        if let Err(error) = self.write_desired(&mut unsaved).await {
            tracing::warn!("until the disk takes them, a restart would forget the latest assignments: {error}");
        }
    }

    pub(super) async fn save_passport(&self, passport: Stored) {
        let mut unsaved = self.unsaved.lock().await;
        unsaved.passport = Some(Arc::new(passport));
        if let Err(error) = self.write_passport(&mut unsaved).await {
            tracing::warn!(
                "until the disk takes it, a restart would need the control plane for a certificate: {error}"
            );
        }
    }

    pub(super) async fn keep_saving(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETRY_EVERY).await;
            let mut unsaved = self.unsaved.lock().await;
            // The first refusal was logged.
            let _ = self.write_desired(&mut unsaved).await;
            let _ = self.write_passport(&mut unsaved).await;
        }
    }

    async fn write_desired(&self, unsaved: &mut Unsaved) -> Result<()> {
        if let Some(desired) = unsaved.desired.clone() {
            self.with_store(move |store| store.save_desired(&desired)).await?;
            unsaved.desired = None;
        }
        Ok(())
    }

    async fn write_passport(&self, unsaved: &mut Unsaved) -> Result<()> {
        if let Some(passport) = unsaved.passport.clone() {
            self.with_store(move |store| store.save_passport(passport.as_ref())).await?;
            unsaved.passport = None;
        }
        Ok(())
    }
}
