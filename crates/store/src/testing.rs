//! What this crate's tests share.

use modelcache_manifest::{Digest, FetchKey};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use crate::{
    Store,
    blob::{Blob, Import, Lease},
    space::Budget,
};

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7070),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Repeats a block of odd length, which is quick and still differs from piece to piece.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut block = [0; 4099];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut content = block.repeat(length.div_ceil(block.len()));
    content.truncate(length);
    content
}

pub fn key(number: usize) -> FetchKey {
    FetchKey(Digest::of(number.to_be_bytes()))
}

pub fn new_store(budget: Budget) -> (TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), budget).unwrap();
    store.create().unwrap();
    (folder, store)
}

/// Stores `content` under the key of that number.
pub fn import(store: &Store, number: usize, content: &[u8], lease: &Lease) -> Blob {
    let import = Import {
        key: key(number),
        size: Some(content.len() as u64),
        origin: "test",
        path: &"file".parse().unwrap(),
        read_error: &|error| panic!("{error}"),
    };
    store.blobs().import(import, content, lease).unwrap()
}
