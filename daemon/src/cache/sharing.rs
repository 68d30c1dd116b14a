//! What one revision's download exchanges with peers: where it reads from, and what it offers.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
};

use modelcache_transfer::{BlobReader, PeerSource, peer::UpstreamSelector};
use tokio::sync::watch;

/// A file is named by its index in the pin.
pub struct PeerSharing {
    pub selector: Arc<UpstreamSelector>,
    /// The URL path below which peers serve the revision's files.
    revision_path: String,
    /// Fires when the control plane should get a new report.
    report_changed: watch::Sender<()>,
    /// The files that are stored or on their way.
    offers: watch::Sender<HashMap<usize, BlobReader>>,
    /// The files of which a peer has reported a wrong piece.
    suspects: Mutex<BTreeSet<usize>>,
}

impl PeerSharing {
    pub fn new(
        selector: UpstreamSelector,
        revision_path: String,
        report_changed: watch::Sender<()>,
    ) -> Self {
        Self {
            selector: Arc::new(selector),
            revision_path,
            report_changed,
            offers: watch::Sender::default(),
            suspects: Mutex::default(),
        }
    }

    /// Has the node report that it is downloading. It gets no route before that.
    pub fn request_route(&self) {
        self.report_changed.send_replace(());
    }

    pub fn source(&self, file: usize) -> PeerSource {
        PeerSource {
            selector: self.selector.clone(),
            path: format!("{}/{file}", self.revision_path),
            file,
        }
    }

    pub fn offer(&self, file: usize, blob: BlobReader) {
        self.offers.send_modify(|offers| {
            offers.insert(file, blob);
        });
    }

    pub fn withdraw_offer(&self, file: usize) {
        self.offers.send_modify(|offers| {
            offers.remove(&file);
        });
    }

    pub fn offered(&self, file: usize) -> Option<BlobReader> {
        self.offers.borrow().get(&file).cloned()
    }

    pub async fn until_offered(&self, file: usize) {
        let _ = self
            .offers
            .subscribe()
            .wait_for(|offers| offers.contains_key(&file))
            .await;
    }

    pub fn suspect(&self, file: usize) {
        self.suspects.lock().unwrap().insert(file);
    }

    pub fn take_suspects(&self) -> BTreeSet<usize> {
        std::mem::take(&mut self.suspects.lock().unwrap())
    }
}
