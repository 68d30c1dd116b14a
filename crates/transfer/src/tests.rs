//! Single blobs, from a real HTTP origin and from peers, with no model and no daemon.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::http::{StatusCode, request::Parts};
use modelcache_manifest::{
    Digest, Peer, PeerSet, Pin, PinnedFile, Reason, Request, Result, Route, Supply,
};
use modelcache_origin::{Credentials, FileSource, Files, Origins};
use modelcache_store::{Store, hash::PIECE_BYTES, model::Eviction, space::Budget};
use modelcache_test_origin::{Content, Fault, TestOrigin};
use modelcache_transport::{Listener, Services, Trust};
use tempfile::TempDir;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{peer::*, *};

const NAME: &str = "weights.bin";
const PIECE: u64 = PIECE_BYTES as u64;

/// One file at an origin.
struct Sample {
    origin: TestOrigin,
    content: Content,
    pin: Pin,
    files: Arc<Opener>,
}

struct Opener(Files);

#[async_trait::async_trait]
impl OriginSource for Opener {
    fn address(&self) -> String {
        "test".into()
    }

    async fn open(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        self.0(file)
    }
}

impl Sample {
    async fn of(size: u64) -> Self {
        let origin = TestOrigin::start();
        let content = Content::noise(1, size as usize);
        let url = origin.put(NAME, &content);
        let origins = Origins::new(Duration::from_secs(3600), Default::default());
        let request = Request::parse(&url, &[], &[], content.sha256()).unwrap();
        let pin = origins
            .resolve(&request, &Credentials::default())
            .await
            .unwrap()
            .pin;
        let files = Arc::new(Opener(
            origins.files(&pin, &Credentials::default()).unwrap(),
        ));
        Self {
            origin,
            content,
            pin,
            files,
        }
    }

    fn request(&self, node: &Node) -> BlobRequest {
        let file = self.pin.files()[0].clone();
        BlobRequest {
            key: self.pin.fetch_key(&file),
            file,
            sealed: None,
            origin: self.files.clone(),
            peers: None,
            salvage: None,
            batch: node
                .fetcher
                .batch(Progress::default(), watch::channel(Priority::default()).1),
            share: 0,
            stop: CancellationToken::new(),
        }
    }

    fn bytes(&self, range: std::ops::Range<u64>) -> Vec<u8> {
        self.content
            .read(range.start, (range.end - range.start) as usize)
    }

    fn sha256(&self) -> Digest {
        self.content.sha256().parse().unwrap()
    }
}

/// Reads from a download that is held before its end.
async fn read_early(handle: &BlobHandle, range: std::ops::Range<u64>) -> (Vec<u8>, Checkpoint) {
    match handle.reader().read(range).await.unwrap() {
        Reading::Unverified(bytes, checkpoint) => (bytes, checkpoint),
        Reading::Complete(_) => panic!("the download has ended"),
    }
}

struct Node {
    folder: TempDir,
    fetcher: Fetcher,
    counters: Counters,
}

impl Node {
    fn new() -> Self {
        Self::in_folder(tempfile::tempdir().unwrap())
    }

    fn in_folder(folder: TempDir) -> Self {
        let store = Store::open(folder.path(), Budget::UNLIMITED).unwrap();
        let counters = Counters::default();
        let fetcher = Fetcher::new(store, Limits::default(), counters.clone()).unwrap();
        Self {
            folder,
            fetcher,
            counters,
        }
    }

    /// Serves one blob at `/blobs/granted`.
    async fn serve(&self, blob: BlobReader) -> Server {
        let corruptions = Arc::new(AtomicUsize::new(0));
        let catalog = OneBlob {
            blob,
            corruptions: corruptions.clone(),
        };
        let services = Services::default().http(routes(&self.fetcher, "/blobs/{grant}", catalog));
        let listener = Listener::bind("127.0.0.1:0".parse().unwrap(), "--listen")
            .await
            .unwrap();
        let peer = Peer {
            node: "parent".parse().unwrap(),
            address: format!("http://{}", listener.address()),
        };
        let shutdown = CancellationToken::new();
        tokio::spawn(listener.serve(services, shutdown.clone()));
        Server {
            peer,
            corruptions,
            _stop_on_drop: shutdown.drop_guard(),
        }
    }

    /// Routes to the server. The routing's sender is dropped, so nothing waits for another route.
    fn peers(&self, server: &Server, path: &str) -> Option<PeerSource> {
        let route = Route {
            supplies: vec![Supply::Peers(PeerSet {
                parents: vec![server.peer.clone()],
                spares: Vec::new(),
            })],
            ..Route::default()
        };
        let (_, routing) = watch::channel(Routing {
            route: Some(route),
            ..Routing::default()
        });
        let trust = PeerTrust {
            own_name: "child".parse().unwrap(),
            tls: Trust::default().http_tls().unwrap(),
            server_name: None,
            checks_node: false,
            token: None,
        };
        let selector = UpstreamSelector::new(
            self.fetcher.counters(),
            trust,
            routing,
            watch::Sender::new(()),
        );
        Some(PeerSource {
            selector: Arc::new(selector),
            path: path.into(),
            file: 0,
        })
    }
}

struct Server {
    peer: Peer,
    corruptions: Arc<AtomicUsize>,
    _stop_on_drop: DropGuard,
}

struct OneBlob {
    blob: BlobReader,
    corruptions: Arc<AtomicUsize>,
}

#[async_trait::async_trait]
impl Catalog for OneBlob {
    async fn find(&self, request: &mut Parts) -> Result<Offer, StatusCode> {
        if !request.uri.path().starts_with("/blobs/granted") {
            return Err(StatusCode::FORBIDDEN);
        }
        let corruptions = self.corruptions.clone();
        let on_corruption = Box::new(move || {
            corruptions.fetch_add(1, Relaxed);
        });
        Ok(Offer {
            blob: Some(self.blob.clone()),
            on_corruption,
        })
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blob_is_fetched_and_stays_leased_until_its_lease_is_dropped() {
    let sample = Sample::of(2 * PIECE + 7).await;
    let node = Node::new();
    let (blob, lease) = node
        .fetcher
        .get(sample.request(&node))
        .done()
        .await
        .unwrap();
    assert_eq!(blob.sha256, sample.sha256());

    let path = node
        .folder
        .path()
        .join("blobs")
        .join(sample.content.sha256());
    let evict = || {
        Eviction::begin(node.fetcher.store())
            .unwrap()
            .remove_files(&[blob.sha256], &[])
            .unwrap()
    };
    evict();
    assert!(sample.content.is_in(&path));
    drop(lease);
    evict();
    assert!(!path.exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_for_one_key_share_one_download_and_all_read_it_while_it_arrives() {
    let sample = Sample::of(3 * PIECE).await;
    let node = Node::new();
    let hold = sample.origin.hold_byte(NAME, 2 * PIECE);
    let handles: Vec<_> = (0..5)
        .map(|_| node.fetcher.get(sample.request(&node)))
        .collect();
    for handle in &handles {
        let (bytes, _) = read_early(handle, PIECE + 100..3 * PIECE).await;
        assert!(bytes == sample.bytes(PIECE + 100..2 * PIECE));
        assert_eq!(handle.reader().blob(), None);
    }

    drop(hold);
    for handle in handles {
        assert_eq!(handle.done().await.unwrap().0.sha256, sample.sha256());
    }
    assert_eq!(node.counters.origin_bytes.get(), 3 * PIECE);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_next_request_resumes_a_download_whose_handle_was_dropped() {
    let sample = Sample::of(3 * PIECE).await;
    let node = Node::new();
    let hold = sample.origin.hold_byte(NAME, 2 * PIECE);
    let first = node.fetcher.get(sample.request(&node));
    read_early(&first, PIECE..2 * PIECE).await;
    let second = node.fetcher.get(sample.request(&node));
    drop(first);
    drop(hold);

    assert_eq!(second.done().await.unwrap().0.sha256, sample.sha256());
    assert!(node.counters.origin_bytes.get() <= 4 * PIECE);
}

/// The damage shows whether the partial file is read. A check would find it, and fetch the piece.
#[tokio::test(flavor = "multi_thread")]
async fn a_retry_reads_the_partial_file_only_in_a_new_process_or_if_it_was_modified() {
    for (is_new_process, keeps_date, fetched_by_the_retry) in [
        (false, true, PIECE),
        (true, true, 3 * PIECE),
        (false, false, 3 * PIECE),
    ] {
        let sample = Sample::of(3 * PIECE).await;
        let mut node = Node::new();
        let hold = sample.origin.hold_byte(NAME, 2 * PIECE);
        let request = sample.request(&node);
        let partial = format!("partial/{}", request.key);
        let stop = request.stop.clone();
        let first = node.fetcher.get(request);
        read_early(&first, PIECE..2 * PIECE).await;
        stop.cancel();
        assert!(first.done().await.is_err());
        drop(hold);

        let file = File::options()
            .write(true)
            .open(node.folder.path().join(partial));
        let file = file.unwrap();
        let date = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"rot", 0).unwrap();
        if keeps_date {
            file.set_modified(date).unwrap();
        }
        if is_new_process {
            node = Node::in_folder(node.folder);
        }
        let before = node.counters.origin_bytes.get();
        node.fetcher
            .get(sample.request(&node))
            .done()
            .await
            .unwrap();
        let fetched = node.counters.origin_bytes.get() - before;
        assert_eq!(fetched, fetched_by_the_retry);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_file_fails_its_readers_and_leaves_nothing() {
    let sample = Sample::of(2 * PIECE).await;
    let node = Node::new();
    sample.origin.inject(Fault::FlipBit(5).on(NAME));
    let handle = node.fetcher.get(sample.request(&node));
    let past_the_end = handle.reader().read(2 * PIECE..u64::MAX).await;
    assert_eq!(past_the_end.unwrap_err().reason, Reason::DigestMismatch);
    assert_eq!(
        handle.done().await.err().unwrap().reason,
        Reason::DigestMismatch
    );
    assert_eq!(
        node.fetcher
            .store()
            .space()
            .capacity()
            .unwrap()
            .cached_bytes,
        0
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checkpoint_of_wrong_bytes_differs_from_that_of_the_second_reading() {
    let sample = Sample::of(3 * PIECE).await;
    let node = Node::new();
    sample.origin.inject(Fault::FlipBit(5).on(NAME).times(1));
    let hold = sample.origin.hold_byte(NAME, 2 * PIECE);
    let handle = node.fetcher.get(sample.request(&node));
    let (bytes, checkpoint) = read_early(&handle, 0..100).await;
    assert!(bytes != sample.bytes(0..100));

    drop(hold);
    assert_eq!(handle.done().await.unwrap().0.sha256, sample.sha256());
    let verified = node.fetcher.store().blobs().pieces(sample.sha256());
    assert_ne!(
        verified.state_after(checkpoint.pieces).unwrap(),
        checkpoint.state
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_is_served_while_the_blob_arrives() {
    let sample = Sample::of(3 * PIECE + 7).await;
    let parent = Node::new();
    let hold = sample.origin.hold_byte(NAME, 2 * PIECE);
    let at_parent = parent.fetcher.get(sample.request(&parent));
    let server = parent.serve(at_parent.reader()).await;

    let child = Node::new();
    let peers = child.peers(&server, "/blobs/granted");
    let at_child = child.fetcher.get(BlobRequest {
        peers,
        ..sample.request(&child)
    });
    let (bytes, _) = read_early(&at_child, PIECE..2 * PIECE).await;
    assert!(bytes == sample.bytes(PIECE..2 * PIECE));
    assert_eq!(at_parent.reader().blob(), None);

    drop(hold);
    assert_eq!(at_child.done().await.unwrap().0.sha256, sample.sha256());
    assert_eq!(child.counters.origin_bytes.get(), 0);
    assert!(parent.counters.sent_bytes.get() >= sample.content.size());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_gives_nothing_that_its_catalog_has_not_granted() {
    let sample = Sample::of(100).await;
    let parent = Node::new();
    let (blob, _lease) = parent
        .fetcher
        .get(sample.request(&parent))
        .done()
        .await
        .unwrap();
    let server = parent.serve(parent.fetcher.reader(blob)).await;

    let child = Node::new();
    let peers = child.peers(&server, &format!("/blobs/{}", blob.sha256));
    child
        .fetcher
        .get(BlobRequest {
            peers,
            ..sample.request(&child)
        })
        .done()
        .await
        .unwrap();
    assert_eq!(parent.counters.sent_bytes.get(), 0);
    assert_eq!(child.counters.origin_fallbacks.get(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_with_a_wrong_piece_is_told_and_the_rest_comes_from_the_origin() {
    let sample = Sample::of(3 * PIECE).await;
    let parent = Node::new();
    let (blob, _lease) = parent
        .fetcher
        .get(sample.request(&parent))
        .done()
        .await
        .unwrap();
    let path = parent
        .folder
        .path()
        .join("blobs")
        .join(sample.content.sha256());
    let mut damaged = sample.bytes(0..3 * PIECE);
    damaged[2 * PIECE_BYTES] ^= 1;
    std::fs::remove_file(&path).unwrap();
    std::fs::write(&path, damaged).unwrap();
    let server = parent.serve(parent.fetcher.reader(blob)).await;

    let child = Node::new();
    let peers = child.peers(&server, "/blobs/granted");
    let fetched = child
        .fetcher
        .get(BlobRequest {
            peers,
            ..sample.request(&child)
        })
        .done()
        .await;
    assert_eq!(fetched.unwrap().0, blob);
    assert_eq!(server.corruptions.load(Relaxed), 1);
    assert_eq!(child.counters.origin_bytes.get(), PIECE);
}
