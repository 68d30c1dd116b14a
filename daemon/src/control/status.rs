//! What is known only while the daemon is connected. The stream writes it, and others read it.

use modelcache_manifest::InUse;
use tokio::sync::watch;

#[derive(Default)]
pub struct ControlStatus {
    is_connected: watch::Sender<bool>,
    mounts: watch::Sender<Option<InUse>>,
}

impl ControlStatus {
    pub fn is_connected(&self) -> bool {
        *self.is_connected.borrow()
    }

    pub fn watch_connection(&self) -> watch::Receiver<bool> {
        self.is_connected.subscribe()
    }

    pub fn knows_mounts(&self) -> bool {
        self.mounts.borrow().is_some()
    }

    /// What this node's pods mount. It is `None` while disconnected, and outside a cluster.
    pub fn mounts(&self) -> Option<InUse> {
        self.mounts.borrow().clone()
    }

    /// Fires with each message of assignments, and on a disconnect.
    pub fn watch_mounts(&self) -> watch::Receiver<Option<InUse>> {
        self.mounts.subscribe()
    }

    pub(super) fn set_connected(&self) {
        self.is_connected
            .send_if_modified(|is_connected| !std::mem::replace(is_connected, true));
    }

    pub(super) fn set_disconnected(&self) {
        self.is_connected.send_replace(false);
        self.set_mounts(None);
    }

    pub(super) fn set_mounts(&self, mounts: Option<InUse>) {
        self.mounts.send_replace(mounts);
    }
}
