//! Random operations on a real folder, compared with a simple model of what should be there.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
};

use modelcache_manifest::{Check, Digest, Origin, Pin, PinnedFile, Reason, Request, Revision, Seal, SealedFile};
use proptest::prelude::*;

use super::*;
use crate::{ModelId, Store, blob::{Partial, Provenance}, fs, hash::{FileHasher, PIECE_BYTES}, space::{Budget, Reservation}, testing::{key, new_store, noise, seeded}};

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
    id: ModelId,
}

impl Fixture {
    fn new() -> Self {
        let contents: Vec<_> = SIZES.iter().map(|size| noise(*size as u64, *size)).collect();
        let sealed = contents.iter().enumerate().map(|(index, content)| SealedFile {
            path: format!("{}{index}", "d/".repeat(index)).parse().unwrap(),
            size: content.len() as u64,
            sha256: Digest::of(content),
        });
        Self { sealed: sealed.collect(), contents, id: ModelId::Pulled("m".parse().unwrap()) }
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
        let lock = store.blobs().try_lock(key(file)).unwrap().unwrap();
        let mut partial = Partial::open(lock, Some(size), true).unwrap();
        assert!(store.blobs().try_lock(key(file)).unwrap().is_none());
        let mut hasher = FileHasher::default();
while partial.resume_piece(&mut hasher, &mut vec![0; PIECE_BYTES]).unwrap() {}
        let found = partial.length() as usize / PIECE_BYTES;
        for piece in self.contents[file].chunks(PIECE_BYTES).skip(found).take(pieces) {
            partial.write(partial.length(), piece, hasher.add(piece)).unwrap();
        }
        if partial.length() < size {
            return (found, Some(partial.length() as usize / PIECE_BYTES));
        }
        assert_eq!(hasher.finish().sha256, sha256);
        let provenance = Provenance::now((&self.sealed[file]).into(), "test".into(), path);
partial.commit(&provenance, &store.blobs().lease()).unwrap();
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
            Step::Reserve { file } => store.space().reserve(&[Reservation { key: key(file), size: SIZES[file] as u64 }]).unwrap(),
            Step::Publish { revision } => {
                let needed =
                    model.published.get(&revision).cloned().unwrap_or(REVISIONS[revision].iter().copied().collect());
                let outcome = store.revision(&self.id, &self.record(revision)).publish(&store.begin().unwrap());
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
                fs::remove(&store.revision(&self.id, &self.record(revision)).path().join(&self.sealed[file].path)).unwrap();
                model.published.get_mut(&revision).unwrap().insert(file);
            }
            Step::Overwrite { file } if model.stored.remove(&file) => {
                std::fs::set_permissions(blob(file), std::fs::Permissions::from_mode(0o644)).unwrap();
                fs::open(&blob(file)).unwrap().write_all_at(b"wrong", 50).unwrap();
                let users = model.published.iter_mut().filter(|(revision, _)| REVISIONS[**revision].contains(&file));
                users.for_each(|(_, damaged)| damaged.extend([file]));
            }
            Step::CorruptPartial { piece } if model.resumable_pieces.get(&3).is_some_and(|held| piece < *held) => {
                let partial = fs::open(&store.layout.partial(key(3))).unwrap();
                partial.write_all_at(b"wrong", (piece * PIECE_BYTES) as u64).unwrap();
                model.resumable_pieces.insert(3, piece);
            }
            Step::Touch { file } if model.stored.contains(&file) => {
                std::fs::File::open(blob(file)).unwrap().set_modified(std::time::SystemTime::now()).unwrap();
            }
            Step::Restart => drop(Store::open(store.root(), Budget::UNLIMITED).unwrap().begin().unwrap()),
            _ => {}
        }
    }

    fn compare(&self, store: &Store, model: &Model) {
        for file in 0..SIZES.len() {
            assert_eq!(store.blobs().contains(key(file)), model.stored.contains(&file), "file {file}");
        }
        assert_eq!(store.models().records().unwrap().len(), model.published.len());
        for (revision, files) in REVISIONS.iter().enumerate() {
            let record = self.record(revision);
            let expected = match model.published.get(&revision) {
                None => Integrity::Unpublished,
                Some(damaged) if damaged.is_empty() => Integrity::Intact,
                Some(_) => Integrity::Changed,
            };
            assert_eq!(store.revision(&self.id, &record).inspect(), expected, "revision {revision}");
            assert_eq!(store.revision(&self.id, &record).is_intact(), expected == Integrity::Intact);
            for file in files.iter().filter(|_| expected == Integrity::Intact) {
                let path = store.revision(&self.id, &record).path().join(&self.sealed[*file].path);
                assert!(std::fs::read(&path).unwrap() == self.contents[*file]);
                let link = path.metadata().unwrap();
                let blob = store.layout.blob(self.sealed[*file].sha256);
                assert_eq!((link.mode() & 0o777, link.ino()), (0o444, blob.metadata().unwrap().ino()));
            }
        }
    }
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
fn a_revision_never_changes_its_content() {
    let (_folder, store) = new_store(Budget::UNLIMITED);
    let fixture = Fixture::new();
    (0..4).for_each(|file| assert_eq!(fixture.fetch(&store, file, 9).1, None));
    let activity = store.begin().unwrap();
    store.revision(&fixture.id, &fixture.record(0)).publish(&activity).unwrap();
    let forged = Record { seal: fixture.record(1).seal, ..fixture.record(0) };
    assert_eq!(store.revision(&fixture.id, &forged).publish(&activity).unwrap_err().reason, Reason::DigestMismatch);
    assert_eq!(store.model(&fixture.id).record(&forged.name()), Some(fixture.record(0)));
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
    fs::set_date(&old, std::time::UNIX_EPOCH).unwrap();
    store.model(&id).hide_damaged("r1").unwrap();
    store.model(&id).set_current("r2").unwrap();
    assert!(store.models().published().unwrap()[0].last_current > std::time::UNIX_EPOCH);
}
