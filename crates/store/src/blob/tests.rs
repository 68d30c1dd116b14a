//! Blobs on a real disk, with no model.

use std::time::{Duration, SystemTime};

use modelcache_manifest::Reason;
use proptest::prelude::*;

use super::*;
use crate::{
    hash::Midstate,
    model::Eviction,
    space::Budget,
    testing::{import, key, new_store, noise, seeded},
};

/// A file of three pieces and a short one.
struct Sample {
    content: Vec<u8>,
    entries: Vec<Option<Midstate>>,
    provenance: Provenance,
}

impl Sample {
    fn new() -> Self {
        let content = noise(1, 3 * PIECE_BYTES + 7);
        let mut hasher = FileHasher::default();
        let entries = content
            .chunks(PIECE_BYTES)
            .map(|piece| hasher.add(piece))
            .collect();
        let blob = Blob {
            sha256: Digest::of(&content),
            size: content.len() as u64,
        };
        let provenance = Provenance::now(blob, "test".into(), "file".parse().unwrap());
        Self {
            content,
            entries,
            provenance,
        }
    }

    fn write(&self, store: &Store, indexes: &[usize]) -> Partial {
        let lock = store.blobs().try_lock(key(0)).unwrap().unwrap();
        let mut partial = Partial::open(lock, Some(self.provenance.size), true).unwrap();
        for &index in indexes {
            let piece = self.content.chunks(PIECE_BYTES).nth(index).unwrap();
            let offset = (index * PIECE_BYTES) as u64;
            partial.data().write_at(piece, offset).unwrap();
        }
        let pieces = self.content.chunks(PIECE_BYTES).enumerate();
        for (index, piece) in pieces.take_while(|(index, _)| indexes.contains(index)) {
            partial.record(piece.len(), self.entries[index]).unwrap();
        }
        partial
    }
}

fn cached_bytes(store: &Store) -> u64 {
    store.space().capacity().unwrap().cached_bytes
}

fn evict(store: &Store, blobs: &[Digest], partials: &[FetchKey]) -> Vec<Digest> {
    Eviction::begin(store)
        .unwrap()
        .remove_files(blobs, partials)
        .unwrap()
        .blobs
}

#[test]
fn pieces_that_are_written_in_any_order_make_the_same_blob_and_table() {
    let sample = Sample::new();
    proptest!(seeded(12), |(order in Just(vec![0, 1, 2, 3]).prop_shuffle())| {
        let (_folder, store) = new_store(Budget::UNLIMITED);
        let partial = sample.write(&store, &order);
        partial.commit(&sample.provenance, &store.blobs().lease()).unwrap();

        let sha256 = sample.provenance.sha256;
        let files = store.blobs().pieces(sha256);
        for (index, expected) in sample.content.chunks(PIECE_BYTES).enumerate() {
            let piece = files.read_piece(index as u64, expected.len(), Some(sha256)).unwrap();
            prop_assert!(piece.bytes == expected);
            prop_assert!(piece.is_valid_at((index * PIECE_BYTES) as u64));
        }
    });
}

#[test]
fn a_blob_that_has_lost_its_table_gives_the_same_states() {
    let sample = Sample::new();
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let partial = sample.write(&store, &[0, 1, 2, 3]);
    partial
        .commit(&sample.provenance, &store.blobs().lease())
        .unwrap();

    let files = store.blobs().pieces(sample.provenance.sha256);
    std::fs::remove_file(&files.table).unwrap();
    assert_eq!(files.open().unwrap().state_after(3).ok(), sample.entries[2]);
}

#[test]
fn a_file_with_a_gap_is_not_committed_and_resumes_before_the_gap() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let sample = Sample::new();
    let partial = sample.write(&store, &[3, 0, 2]);
    assert_eq!(partial.length(), PIECE_BYTES as u64);
    let refusal = partial
        .commit(&sample.provenance, &store.blobs().lease())
        .unwrap_err();
    assert_eq!(refusal.reason, Reason::Internal);
    assert!(!store.blobs().contains(key(0)));

    let partial = sample.write(&store, &[]);
    let runs = partial.listed_from(0);
    assert_eq!(runs.len(), 1);
    assert_eq!(runs[0].entries(), [sample.entries[0].unwrap()]);
    assert_eq!(partial.data().count_right(&runs[0]), 1);
}

#[test]
fn a_partial_file_that_nobody_resumes_is_removed_after_a_week() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    drop(Sample::new().write(&store, &[0]));
    let is_kept_after = |days: u64| {
        let then = SystemTime::now() - Duration::from_secs(days * 24 * 3600);
        fs::set_date(&store.layout.partial_table(key(0)), then).unwrap();
        store.begin().unwrap();
        store.layout.partial(key(0)).exists()
    };
    assert!(is_kept_after(6));
    assert!(!is_kept_after(8));
}

#[test]
fn a_blob_survives_eviction_until_its_last_lease_ends() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let first = store.blobs().lease();
    let blob = import(&store, 1, b"content", &first);
    let second = store.blobs().lease();
    assert_eq!(
        store.blobs().find(key(1), &Expected::default(), &second),
        Some(blob)
    );

    for lease in [first, second] {
        assert_eq!(evict(&store, &[blob.sha256], &[]), [blob.sha256]);
        assert!(store.blobs().contains(key(1)));
        drop(lease);
    }
    assert_eq!(evict(&store, &[blob.sha256], &[]), []);
    assert_eq!(store.blobs().provenance(key(1)), None);
}

#[test]
fn a_partial_file_survives_eviction_while_its_key_is_leased() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    drop(Sample::new().write(&store, &[0]));
    let lease = store.blobs().lease();
    lease.hold_key(key(0));
    evict(&store, &[], &[key(0)]);
    assert!(store.layout.partial(key(0)).exists());

    drop(lease);
    evict(&store, &[], &[key(0)]);
    assert!(!store.layout.partial(key(0)).exists());
}

#[test]
fn a_leased_key_covers_the_blob_that_another_download_stores_for_it() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    assert_eq!(store.blobs().leased().since, None);
    let waiting = store.blobs().lease();
    waiting.hold_key(key(1));
    let blob = import(&store, 1, b"content", &store.blobs().lease());

    let leased = store.blobs().leased();
    assert!(leased.blobs.contains(&blob.sha256));
    let stored_at = store.models().inventory().unwrap().blobs[&blob.sha256].changed_at;
    assert!(leased.since.unwrap() <= stored_at);
}

#[test]
fn a_blob_with_another_digest_than_expected_is_neither_found_nor_leased() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    import(&store, 1, b"content", &store.blobs().lease());
    let lease = store.blobs().lease();
    let expected = Expected {
        sha256: Some(Digest::of("other")),
        checksum: None,
    };
    assert_eq!(store.blobs().find(key(1), &expected, &lease), None);
    assert!(store.blobs().leased().blobs.is_empty());
}

#[test]
fn the_count_of_space_follows_this_process_without_a_listing() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let first = import(&store, 1, &[1; 100], &store.blobs().lease());
    assert_eq!(cached_bytes(&store), 100);

    // Only a listing would see this.
    let path = store.layout.blob(first.sha256);
    std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    fs::open(&path).unwrap().set_len(5000).unwrap();

    let second = import(&store, 2, &[2; 20], &store.blobs().lease());
    import(&store, 3, &[2; 20], &store.blobs().lease());
    assert_eq!(cached_bytes(&store), 120);
    evict(&store, &[second.sha256], &[]);
    assert_eq!(cached_bytes(&store), 100);
}

#[test]
fn the_count_of_space_sees_what_other_processes_add_and_remove_at_once() {
    let (folder, ours) = new_store(Budget::UNLIMITED);
    let theirs = Store::open(folder.path(), Budget::UNLIMITED).unwrap();
    let mut blobs = Vec::new();
    for number in 0..30 {
        let store = if number % 3 == 0 { &theirs } else { &ours };
        blobs.push(import(
            store,
            number,
            &[number as u8; 10],
            &store.blobs().lease(),
        ));
        assert_eq!(cached_bytes(&ours), 10 * blobs.len() as u64);
        if number % 2 == 0 {
            assert_eq!(cached_bytes(&theirs), 10 * blobs.len() as u64);
        }
    }
    while let Some(blob) = blobs.pop() {
        std::fs::remove_file(ours.layout.blob(blob.sha256)).unwrap();
        assert_eq!(cached_bytes(&ours), 10 * blobs.len() as u64);
    }
}
