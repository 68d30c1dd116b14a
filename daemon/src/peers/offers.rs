//! What a download under way can already give to peers.

use std::{
    collections::{HashMap, HashSet},
    sync::Mutex,
};

use modelcache_manifest::Digest;
use tokio::sync::watch;

use super::Stock;
use crate::store::PieceFiles;

#[derive(Clone, Debug)]
pub enum Holding {
    /// `reading` differs each time the file is started again.
    Partial {
        files: PieceFiles,
        bytes: u64,
        reading: u64,
    },
    Whole {
        sha256: Digest,
        size: u64,
    },
}

impl Holding {
    pub fn stock(&self) -> Stock {
        match *self {
            Self::Partial { bytes, .. } => Stock { bytes, sha256: None },
            Self::Whole { sha256, size } => Stock { bytes: size, sha256: Some(sha256) },
        }
    }

    /// Whether what was read under `self` is still what the file holds.
    pub fn lasts_into(&self, later: &Self) -> bool {
        match (self, later) {
            (Self::Partial { reading, .. }, Self::Partial { reading: later, .. }) => reading == later,
            (Self::Whole { sha256, .. }, Self::Whole { sha256: later, .. }) => sha256 == later,
            _ => false,
        }
    }
}

/// Files are named by their index in the pin.
#[derive(Default)]
pub struct Offers {
    state: Mutex<State>,
    pub changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    holdings: HashMap<usize, Holding>,
    doubted: HashSet<usize>,
}

impl Offers {
    pub fn get(&self, file: usize) -> Option<Holding> {
        self.state.lock().unwrap().holdings.get(&file).cloned()
    }

    pub fn set(&self, file: usize, holding: Holding) {
        self.state.lock().unwrap().holdings.insert(file, holding);
        self.changed.send_replace(());
    }

    /// Call before the file's bytes are overwritten.
    pub fn withdraw(&self, file: usize) {
        self.state.lock().unwrap().holdings.remove(&file);
    }

    pub fn doubt(&self, file: usize) {
        self.state.lock().unwrap().doubted.insert(file);
    }

    pub fn take_doubts(&self) -> HashSet<usize> {
        std::mem::take(&mut self.state.lock().unwrap().doubted)
    }
}
