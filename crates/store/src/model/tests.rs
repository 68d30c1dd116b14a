//! Tests publishing. The main test applies random operations to a real store, and compares the
//! store with a simple prediction of its state after each one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{File, Permissions},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::PathBuf,
    time::{SystemTime, UNIX_EPOCH},
};

use modelcache_manifest::{
    Check, Digest, Origin, Pin, PinnedFile, Reason, Request, Revision, Seal, SealedFile,
};
use proptest::prelude::*;

use super::*;
use crate::{
    ModelId, Store,
    blob::{Partial, Provenance},
    fs,
    hash::{FileHasher, PIECE_BYTES},
    space::{Budget, Reservation},
    testing::{key, new_store, noise, seeded},
};

/// The size of each file. The tests refer to a file by its index here.
const SIZES: [usize; 4] = [0, 100, PIECE_BYTES, 2 * PIECE_BYTES + 7];
/// The only file that has more than one piece.
const LARGE_FILE: usize = 3;
/// The files of each revision. Revisions share files, as real ones do.
const REVISIONS: [&[usize]; 3] = [&[0, 1], &[1, 3], &[1, 2, 3]];

#[derive(Clone, Debug)]
enum Step {
    /// Writes up to this many pieces. If the file is then incomplete, the download is abandoned as
    /// in a crash.
    Fetch { file: usize, pieces: usize },
    /// Reserves space for a file.
    Reserve { file: usize },
    /// Publishes a revision, or repairs it if it is published already.
    Publish { revision: usize },
    /// Removes the first file from a published revision's folder.
    RemoveFile { revision: usize },
    /// Changes the content of a blob.
    Overwrite { file: usize },
    /// Changes one piece in the partial download of [`LARGE_FILE`].
    CorruptPartial { piece: usize },
    /// Changes a blob's modification time, but not its content.
    Touch { file: usize },
    /// Opens the store again, as a new process would.
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..4usize, 1..4usize).prop_map(|(file, pieces)| Step::Fetch { file, pieces }),
        1 => (0..4usize).prop_map(|file| Step::Reserve { file }),
        5 => (0..3usize).prop_map(|revision| Step::Publish { revision }),
        1 => (0..3usize).prop_map(|revision| Step::RemoveFile { revision }),
        1 => (1..4usize).prop_map(|file| Step::Overwrite { file }),
        1 => (0..2usize).prop_map(|piece| Step::CorruptPartial { piece }),
        1 => (0..4usize).prop_map(|file| Step::Touch { file }),
        1 => Just(Step::Restart),
    ]
}

/// The state that the store should be in.
#[derive(Default)]
struct ExpectedState {
    /// The files that have an intact blob.
    stored: BTreeSet<usize>,
    /// For each partial file, the number of pieces that a download can resume from.
    resumable_pieces: BTreeMap<usize, usize>,
    /// For each published revision, the files that are damaged.
    published: BTreeMap<usize, BTreeSet<usize>>,
}

struct FetchOutcome {
    /// The number of pieces that an earlier download had left.
    resumed_pieces: usize,
    /// The number of pieces in the partial file now. It is `None` if the file was stored.
    partial_pieces: Option<usize>,
}

/// One model, and the content of its files.
struct Fixture {
    contents: Vec<Vec<u8>>,
    sealed: Vec<SealedFile>,
    id: ModelId,
}

impl Fixture {
    fn new() -> Self {
        let contents: Vec<_> = SIZES
            .iter()
            .map(|size| noise(*size as u64, *size))
            .collect();
        let sealed = contents
            .iter()
            .enumerate()
            .map(|(index, content)| SealedFile {
                path: format!("{}{index}", "d/".repeat(index)).parse().unwrap(),
                size: content.len() as u64,
                sha256: Digest::of(content),
            })
            .collect();
        Self {
            contents,
            sealed,
            id: ModelId::Pulled("m".parse().unwrap()),
        }
    }

    fn record(&self, revision: usize) -> Record {
        let files: Vec<_> = REVISIONS[revision]
            .iter()
            .map(|file| self.sealed[*file].clone())
            .collect();
        let pinned_files = files
            .iter()
            .map(|file| {
                PinnedFile::new(
                    file.path.clone(),
                    Some(file.size),
                    Check::Sha256(file.sha256),
                )
            })
            .collect();
        let origin = Origin::Http {
            url: "http://h/f".parse().unwrap(),
        };
        let pin = Pin::new(origin, pinned_files).unwrap();
        let request = Request::parse("o/m", &[], &[], "").unwrap();

        Record {
            warnings: Vec::new(),
            revision: Revision::new(&request, &pin),
            origin: "test".into(),
            seal: Seal { files },
            unpacked: None,
            traffic: Default::default(),
            published_at: None,
        }
    }

    fn blob_path(&self, store: &Store, file: usize) -> PathBuf {
        store.layout.blob(self.sealed[file].sha256)
    }

    /// Returns the path of a file in a revision's folder.
    fn published_path(&self, store: &Store, revision: usize, file: usize) -> PathBuf {
        let record = self.record(revision);
        let folder = store.revision(&self.id, &record).path();
        folder.join(&self.sealed[file].path)
    }

    /// Resumes a file's download, and writes up to `pieces` more pieces. A complete file is stored.
    fn fetch(&self, store: &Store, file: usize, pieces: usize) -> FetchOutcome {
        let SealedFile { path, size, sha256 } = self.sealed[file].clone();
        let lock = store.blobs().try_lock(key(file)).unwrap().unwrap();
        let mut partial = Partial::open(lock, Some(size), true).unwrap();
        assert!(store.blobs().try_lock(key(file)).unwrap().is_none());

        let mut hasher = FileHasher::default();
        for run in partial.listed_from(0) {
            let right = partial.data().count_right(&run);
            if run.offset == hasher.size() {
                run.entries()[..right]
                    .iter()
                    .for_each(|entry| hasher.skip(*entry));
            }
        }
        partial.resume_at(hasher.size()).unwrap();
        let resumed_pieces = partial.length() as usize / PIECE_BYTES;

        let missing_pieces = self.contents[file].chunks(PIECE_BYTES).skip(resumed_pieces);
        for piece in missing_pieces.take(pieces) {
            partial.append(piece, hasher.add(piece)).unwrap();
        }
        if partial.length() < size {
            return FetchOutcome {
                resumed_pieces,
                partial_pieces: Some(partial.length() as usize / PIECE_BYTES),
            };
        }

        assert_eq!(hasher.finish().sha256, sha256);
        let provenance = Provenance::now((&self.sealed[file]).into(), "test".into(), path);
        partial.commit(&provenance, &store.blobs().lease()).unwrap();
        FetchOutcome {
            resumed_pieces,
            partial_pieces: None,
        }
    }

    /// Applies a step to both the store and the expected state. A step that is impossible in the
    /// current state does nothing.
    fn apply(&self, store: &Store, expected: &mut ExpectedState, step: Step) {
        match step {
            Step::Fetch { file, pieces } => self.apply_fetch(store, expected, file, pieces),
            Step::Reserve { file } => {
                let reservation = Reservation {
                    key: key(file),
                    size: SIZES[file] as u64,
                };
                store
                    .space()
                    .reserve(&crate::space::Needs::of_files([reservation]))
                    .unwrap();
            }
            Step::Publish { revision } => self.apply_publish(store, expected, revision),
            Step::RemoveFile { revision } => {
                if let Some(damaged) = expected.published.get_mut(&revision) {
                    let file = REVISIONS[revision][0];
                    fs::remove(&self.published_path(store, revision, file)).unwrap();
                    damaged.insert(file);
                }
            }
            Step::Overwrite { file } => self.apply_overwrite(store, expected, file),
            Step::CorruptPartial { piece } => {
                if let Some(resumable) = expected.resumable_pieces.get_mut(&LARGE_FILE)
                    && piece < *resumable
                {
                    let partial = fs::open(&store.layout.partial(key(LARGE_FILE))).unwrap();
                    partial
                        .write_all_at(b"wrong", (piece * PIECE_BYTES) as u64)
                        .unwrap();
                    *resumable = piece;
                }
            }
            Step::Touch { file } => {
                if expected.stored.contains(&file) {
                    let blob = File::open(self.blob_path(store, file)).unwrap();
                    blob.set_modified(SystemTime::now()).unwrap();
                }
            }
            Step::Restart => {
                let reopened = Store::open(store.root(), Budget::UNLIMITED).unwrap();
                drop(reopened.begin().unwrap());
            }
        }
    }

    fn apply_fetch(&self, store: &Store, expected: &mut ExpectedState, file: usize, pieces: usize) {
        if expected.stored.contains(&file) {
            return;
        }

        let outcome = self.fetch(store, file, pieces);
        let resumable = expected.resumable_pieces.remove(&file).unwrap_or(0);
        assert_eq!(outcome.resumed_pieces, resumable);

        if let Some(partial_pieces) = outcome.partial_pieces {
            expected.resumable_pieces.insert(file, partial_pieces);
        } else {
            expected.stored.insert(file);
        }
    }

    fn apply_publish(&self, store: &Store, expected: &mut ExpectedState, revision: usize) {
        let needed: BTreeSet<usize> = match expected.published.get(&revision) {
            Some(damaged) => damaged.clone(),
            None => REVISIONS[revision].iter().copied().collect(),
        };

        let record = self.record(revision);
        let outcome = store
            .revision(&self.id, &record)
            .publish(&store.begin().unwrap());
        assert_eq!(
            outcome.is_ok(),
            needed.is_subset(&expected.stored),
            "{outcome:?}"
        );

        if outcome.is_ok() {
            expected.published.insert(revision, BTreeSet::new());
        } else if let Some(damaged) = expected.published.get_mut(&revision) {
            // A repair stops at the first file that has no blob.
            *damaged = needed
                .into_iter()
                .skip_while(|file| expected.stored.contains(file))
                .collect();
        }
    }

    fn apply_overwrite(&self, store: &Store, expected: &mut ExpectedState, file: usize) {
        if !expected.stored.contains(&file) {
            return;
        }

        let blob = self.blob_path(store, file);
        std::fs::set_permissions(&blob, Permissions::from_mode(0o644)).unwrap();
        fs::open(&blob).unwrap().write_all_at(b"wrong", 50).unwrap();

        expected.stored.remove(&file);
        for (revision, damaged) in &mut expected.published {
            if REVISIONS[*revision].contains(&file) {
                damaged.insert(file);
            }
        }
    }

    /// Asserts that the store is in the expected state.
    fn compare(&self, store: &Store, expected: &ExpectedState) {
        for file in 0..SIZES.len() {
            assert_eq!(
                store.blobs().contains(key(file)),
                expected.stored.contains(&file),
                "file {file}"
            );
        }
        assert_eq!(
            store.models().records().unwrap().len(),
            expected.published.len()
        );

        for revision in 0..REVISIONS.len() {
            let integrity = match expected.published.get(&revision) {
                None => Integrity::Unpublished,
                Some(damaged) if damaged.is_empty() => Integrity::Intact,
                Some(_) => Integrity::Changed,
            };
            let should_be_intact = integrity == Integrity::Intact;

            let record = self.record(revision);
            assert_eq!(
                store.revision(&self.id, &record).inspect().unwrap(),
                integrity,
                "revision {revision}"
            );
            assert_eq!(
                store.revision(&self.id, &record).is_intact().unwrap(),
                should_be_intact
            );
            if should_be_intact {
                self.assert_files_are_published(store, revision);
            }
        }
    }

    /// Asserts that each file has the right content, and is a read-only hard link to its blob.
    fn assert_files_are_published(&self, store: &Store, revision: usize) {
        for &file in REVISIONS[revision] {
            let path = self.published_path(store, revision, file);
            assert!(std::fs::read(&path).unwrap() == self.contents[file]);

            let published = path.metadata().unwrap();
            let blob = self.blob_path(store, file).metadata().unwrap();
            assert_eq!(published.mode() & 0o777, 0o444);
            assert_eq!(published.ino(), blob.ino());
        }
    }
}

#[test]
fn random_operations_agree_with_the_model() {
    let fixture = Fixture::new();
    proptest!(seeded(48), |(steps in prop::collection::vec(step(), 0..50))| {
        let (_folder, store) = new_store(Budget::UNLIMITED);
        let mut expected = ExpectedState::default();
        for step in steps {
            fixture.apply(&store, &mut expected, step);
            fixture.compare(&store, &expected);
        }
    });
}

#[test]
fn a_revision_never_changes_its_content() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let fixture = Fixture::new();
    for file in 0..SIZES.len() {
        assert_eq!(fixture.fetch(&store, file, 9).partial_pieces, None);
    }
    let activity = store.begin().unwrap();
    store
        .revision(&fixture.id, &fixture.record(0))
        .publish(&activity)
        .unwrap();

    let forged = Record {
        seal: fixture.record(1).seal,
        ..fixture.record(0)
    };
    let error = store
        .revision(&fixture.id, &forged)
        .publish(&activity)
        .unwrap_err();

    assert_eq!(error.reason, Reason::DigestMismatch);
    assert_eq!(
        store.model(&fixture.id).record(&forged.name()).unwrap(),
        Some(fixture.record(0))
    );
}

#[test]
fn a_damaged_revision_that_stops_being_current_is_dated_like_any_other() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), Budget::UNLIMITED).unwrap();
    let id = ModelId::Pulled("m".parse().unwrap());
    let _activity = store.begin().unwrap();

    let old = store.layout.model(&id).join("r1");
    fs::create_folders(&old).unwrap();
    store.model(&id).set_current("r1").unwrap();
    fs::set_date(&old, UNIX_EPOCH).unwrap();

    store.model(&id).hide_damaged("r1").unwrap();
    store.model(&id).set_current("r2").unwrap();

    assert!(store.models().published().unwrap()[0].last_current > UNIX_EPOCH);
}
