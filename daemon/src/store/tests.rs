//! Random operations on a real folder, compared with a simple model of what should be there.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
};

use modelcache_manifest::{Check, Digest, Origin, Pin, PinnedFile, Request, Revision, Seal, SealedFile};
use proptest::prelude::*;

use super::*;
use crate::{
    hashing::{FileHasher, PIECE_BYTES},
    testing::{noise, seeded},
};

const SIZES: [usize; 4] = [0, 100, PIECE_BYTES, 2 * PIECE_BYTES + 7];
/// The files of each revision. They overlap, as revisions do.
const REVISIONS: [&[usize]; 3] = [&[0, 1], &[1, 3], &[1, 2, 3]];

#[derive(Clone, Debug)]
enum Step {
    /// Writes up to this many pieces, and dies unless the file is then whole.
    Fetch {
        file: usize,
        pieces: usize,
    },
    Reserve {
        file: usize,
    },
    Publish {
        revision: usize,
    },
    RemoveLink {
        revision: usize,
    },
    Overwrite {
        file: usize,
    },
    CorruptPartial {
        piece: usize,
    },
    Touch {
        file: usize,
    },
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..4usize, 1..4usize).prop_map(|(file, pieces)| Step::Fetch { file, pieces }),
        1 => (0..4usize).prop_map(|file| Step::Reserve { file }),
        5 => (0..3usize).prop_map(|revision| Step::Publish { revision }),
        1 => (0..3usize).prop_map(|revision| Step::RemoveLink { revision }),
        1 => (1..4usize).prop_map(|file| Step::Overwrite { file }),
        1 => (0..2usize).prop_map(|piece| Step::CorruptPartial { piece }),
        1 => (0..4usize).prop_map(|file| Step::Touch { file }),
        1 => Just(Step::Restart),
    ]
}

#[derive(Default)]
struct Model {
    stored: BTreeSet<usize>,
    resumable_pieces: BTreeMap<usize, usize>,
    /// For each published revision, the files that are damaged.
    published: BTreeMap<usize, BTreeSet<usize>>,
}

struct Fixture {
    contents: Vec<Vec<u8>>,
    sealed: Vec<SealedFile>,
    shelf: Shelf,
}

impl Fixture {
    fn new() -> Self {
        let contents: Vec<_> = SIZES.iter().map(|size| noise(*size as u64, *size)).collect();
        let sealed = contents.iter().enumerate().map(|(index, content)| SealedFile {
            path: format!("{}{index}", "d/".repeat(index)).parse().unwrap(),
            size: content.len() as u64,
            sha256: Digest::of(content),
        });
        Self { sealed: sealed.collect(), contents, shelf: Shelf::Pulled("m".parse().unwrap()) }
    }

    fn record(&self, revision: usize) -> Record {
        let files: Vec<_> = REVISIONS[revision].iter().map(|file| self.sealed[*file].clone()).collect();
        let pinned = |f: &SealedFile| PinnedFile::new(f.path.clone(), Some(f.size), Check::Sha256(f.sha256));
        let pin = Pin::new(Origin::Http { url: "http://h/f".parse().unwrap() }, files.iter().map(pinned).collect());
        let revision = Revision::new(&Request::parse("o/m", &[], &[], "").unwrap(), &pin.unwrap());
        Record {
            warnings: Vec::new(),
            revision,
            origin: "test".into(),
            seal: Seal { files },
            unpacked: None,
            traffic: Default::default(),
            published_at: None,
        }
    }

    /// Returns how many pieces it found, and how many there are now, unless the file was stored.
    fn fetch(&self, store: &Store, file: usize, pieces: usize) -> (usize, Option<usize>) {
        let SealedFile { path, size, sha256 } = self.sealed[file].clone();
        let mut partial = store.try_claim(key(file)).unwrap().unwrap().open(Some(size), true).unwrap();
        assert!(store.try_claim(key(file)).unwrap().is_none());
        let mut hasher = partial.resume(FileHasher::default(), |_| true).unwrap();
        let found = partial.length() as usize / PIECE_BYTES;
        for piece in self.contents[file].chunks(PIECE_BYTES).skip(found).take(pieces) {
            partial.append(piece, hasher.add(piece)).unwrap();
        }
        if partial.length() < size {
            return (found, Some(partial.length() as usize / PIECE_BYTES));
        }
        assert_eq!(hasher.finish().sha256, sha256);
        partial.commit(&Provenance::now(sha256, size, "test".into(), path)).unwrap();
        (found, None)
    }

    fn apply(&self, store: &Store, model: &mut Model, step: Step) {
        let blob = |file: usize| store.layout.blob(self.sealed[file].sha256);
        match step {
            Step::Fetch { file, pieces } if !model.stored.contains(&file) => {
                let (found, left) = self.fetch(store, file, pieces);
                assert_eq!(found, model.resumable_pieces.remove(&file).unwrap_or(0));
                match left {
                    Some(left) => drop(model.resumable_pieces.insert(file, left)),
                    None => drop(model.stored.insert(file)),
                }
            }
            Step::Reserve { file } => store.reserve(&[(key(file), SIZES[file] as u64)]).unwrap(),
            Step::Publish { revision } => {
                let needed =
                    model.published.get(&revision).cloned().unwrap_or(REVISIONS[revision].iter().copied().collect());
                let outcome = store.publish(&store.begin().unwrap(), &self.shelf, &self.record(revision));
                assert_eq!(outcome.is_ok(), needed.is_subset(&model.stored), "{outcome:?}");
                if outcome.is_ok() {
                    model.published.insert(revision, BTreeSet::new());
                } else if let Some(damaged) = model.published.get_mut(&revision) {
                    // A repair stops at the first file that it lacks.
                    *damaged = needed.into_iter().skip_while(|file| model.stored.contains(file)).collect();
                }
            }
            Step::RemoveLink { revision } if model.published.contains_key(&revision) => {
                let file = REVISIONS[revision][0];
                disk::remove(&store.folder(&self.shelf, &self.record(revision)).join(&self.sealed[file].path)).unwrap();
                model.published.get_mut(&revision).unwrap().insert(file);
            }
            Step::Overwrite { file } if model.stored.remove(&file) => {
                fs::set_permissions(blob(file), fs::Permissions::from_mode(0o644)).unwrap();
                disk::open(&blob(file)).unwrap().write_all_at(b"wrong", 50).unwrap();
                let users = model.published.iter_mut().filter(|(revision, _)| REVISIONS[**revision].contains(&file));
                users.for_each(|(_, damaged)| damaged.extend([file]));
            }
            Step::CorruptPartial { piece } if model.resumable_pieces.get(&3).is_some_and(|held| piece < *held) => {
                let partial = disk::open(&store.layout.partial(key(3))).unwrap();
                partial.write_all_at(b"wrong", (piece * PIECE_BYTES) as u64).unwrap();
                model.resumable_pieces.insert(3, piece);
            }
            Step::Touch { file } if model.stored.contains(&file) => {
                File::open(blob(file)).unwrap().set_modified(std::time::SystemTime::now()).unwrap();
            }
            Step::Restart => drop(Store::open(store.root(), Budget::UNLIMITED).unwrap().begin().unwrap()),
            _ => {}
        }
    }

    fn compare(&self, store: &Store, model: &Model) {
        for file in 0..SIZES.len() {
            assert_eq!(store.held(key(file)).is_some(), model.stored.contains(&file), "file {file}");
        }
        assert_eq!(store.records().unwrap().len(), model.published.len());
        for (revision, files) in REVISIONS.iter().enumerate() {
            let record = self.record(revision);
            let expected = match model.published.get(&revision) {
                None => Condition::Unpublished,
                Some(damaged) if damaged.is_empty() => Condition::Whole,
                Some(_) => Condition::InDoubt,
            };
            assert_eq!(store.inspect(&self.shelf, &record), expected, "revision {revision}");
            assert_eq!(store.is_whole(&self.shelf, &record), expected == Condition::Whole);
            for file in files.iter().filter(|_| expected == Condition::Whole) {
                let path = store.folder(&self.shelf, &record).join(&self.sealed[*file].path);
                assert!(fs::read(&path).unwrap() == self.contents[*file]);
                let link = path.metadata().unwrap();
                let blob = store.layout.blob(self.sealed[*file].sha256);
                assert_eq!((link.mode() & 0o777, link.ino()), (0o444, blob.metadata().unwrap().ino()));
            }
        }
    }
}

fn key(file: usize) -> Digest {
    Digest::of([file as u8])
}

fn new_store(budget: Budget) -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), budget).unwrap();
    store.create().unwrap();
    (folder, store)
}

#[test]
fn random_operations_agree_with_the_model() {
    let fixture = Fixture::new();
    proptest!(seeded(48), |(steps in prop::collection::vec(step(), 0..50))| {
        let (_folder, store) = new_store(Budget::UNLIMITED); let mut model = Model::default();
        for step in steps {
            fixture.apply(&store, &mut model, step);
            fixture.compare(&store, &model);
        }
    });
}

#[test]
fn a_reservation_counts_until_its_holder_is_gone() {
    let (_folder, store) = new_store(Budget { limit: Some("1000".parse().unwrap()), ..Budget::UNLIMITED });
    let holder = store.begin().unwrap();
    store.reserve(&[(key(1), 600)]).unwrap();
    let second = || store.begin().and_then(|_activity| store.reserve(&[(key(2), 300), (key(3), 300)]));
    assert_eq!(second().unwrap_err().reason, Reason::NoSpace);
    assert_eq!(store.capacity().unwrap().free_bytes, 400);
    drop(holder);
    second().unwrap();
}

#[test]
fn a_revision_never_changes_its_content() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let fixture = Fixture::new();
    (0..4).for_each(|file| assert_eq!(fixture.fetch(&store, file, 9).1, None));
    let activity = store.begin().unwrap();
    store.publish(&activity, &fixture.shelf, &fixture.record(0)).unwrap();
    let forged = Record { seal: fixture.record(1).seal, ..fixture.record(0) };
    assert_eq!(store.publish(&activity, &fixture.shelf, &forged).unwrap_err().reason, Reason::DigestMismatch);
    assert_eq!(store.record(&fixture.shelf, &forged.name()), Some(fixture.record(0)));
}

#[test]
fn a_partial_file_that_nobody_takes_up_goes_after_a_week() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let fixture = Fixture::new();
    fixture.fetch(&store, 3, 1);
    let is_kept_after = |days: u64| {
        let then = std::time::SystemTime::now() - std::time::Duration::from_secs(days * 24 * 3600);
        File::open(store.layout.partial_table(key(3))).unwrap().set_modified(then).unwrap();
        store.begin().unwrap();
        store.layout.partial(key(3)).exists()
    };
    assert!(is_kept_after(6) && !is_kept_after(8));
}

#[test]
fn a_damaged_revision_that_stops_being_current_is_dated_like_any_other() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), Budget::UNLIMITED).unwrap();
    let shelf = Shelf::Pulled("m".parse().unwrap());
    let _activity = store.begin().unwrap();
    let old = store.layout.shelf(&shelf).join("r1");
    disk::create_folders(&old).unwrap();
    store.set_current(&shelf, "r1").unwrap();
    disk::set_date(&old, std::time::UNIX_EPOCH).unwrap();
    store.set_aside(&shelf, "r1").unwrap();
    store.set_current(&shelf, "r2").unwrap();
    assert!(store.published().unwrap()[0].last_current > std::time::UNIX_EPOCH);
}
