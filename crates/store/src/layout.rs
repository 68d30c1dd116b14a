//! Every path of a cache folder. docs/store.md describes them.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use modelcache_manifest::{Digest, FetchKey, ModelKey, Name, Result};

use crate::fs;

pub const FOLDERS: [&str; 9] = [
    "blobs", "pieces", "origins", "partial", "staging", "writing", "records", "models", "locks",
];

/// The files in `locks/` that an eviction needs. They exist beforehand, since a disk may be full.
pub const LOCKS: [&str; 4] = ["activity", "daemon", "space", "publish"];
/// The namespace of pulled models. No Kubernetes namespace can have this name.
const PULLED: &str = "_pulled";
/// The prefix of a revision's folder that is damaged, and hidden from new pods.
pub const DAMAGED: &str = ".damaged-";
/// The prefix of a revision's folder that is removed unless a pod turns out to have it mounted.
pub const WITHDRAWN: &str = ".withdrawn-";

/// Names the folder in which the revisions of one model are published.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ModelId {
    Assigned(ModelKey),
    /// Fetched by `modelcache pull`, and assigned by nobody.
    Pulled(Name),
}

/// The files that let a daemon restart without its control plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateFile {
    /// What the control plane last assigned to this node.
    Assignments,
    /// In a cluster: the node's certificate and key, and the public keys of pods' tokens.
    Credentials,
}

impl ModelId {
    pub(crate) fn parse(namespace: &str, name: &str) -> Option<Self> {
        match namespace {
            PULLED => name.parse().ok().map(Self::Pulled),
            _ => ModelKey::parse_stored(namespace, name)
                .ok()
                .map(Self::Assigned),
        }
    }

    pub fn namespace(&self) -> &str {
        match self {
            Self::Assigned(key) => key.namespace.as_str(),
            Self::Pulled(_) => PULLED,
        }
    }

    pub fn name(&self) -> &Name {
        match self {
            Self::Assigned(ModelKey { name, .. }) | Self::Pulled(name) => name,
        }
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace(), self.name())
    }
}

/// The entries of a folder whose names, without an extension, parse as `T`.
pub fn names_in<T: FromStr>(folder: &Path) -> Result<Vec<T>> {
    let paths = fs::entries(folder)?;
    Ok(paths
        .iter()
        .filter_map(|path| path.file_stem()?.to_str()?.parse().ok())
        .collect())
}

pub struct Layout {
    root: PathBuf,
}

impl Layout {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn format(&self) -> PathBuf {
        self.root.join("format")
    }

    pub fn state(&self, file: StateFile) -> PathBuf {
        self.root.join(match file {
            StateFile::Assignments => "desired.json",
            StateFile::Credentials => "passport.json",
        })
    }

    /// The changes to the assignments since their file was written.
    pub fn assignments_log(&self) -> PathBuf {
        self.state(StateFile::Assignments).with_extension("log")
    }

    pub fn locks(&self) -> PathBuf {
        self.root.join("locks")
    }

    pub fn lock(&self, name: &str) -> PathBuf {
        self.locks().join(name)
    }

    pub fn blobs(&self) -> PathBuf {
        self.root.join("blobs")
    }

    pub fn blob(&self, sha256: Digest) -> PathBuf {
        self.blobs().join(sha256.to_string())
    }

    pub fn table(&self, sha256: Digest) -> PathBuf {
        self.root.join("pieces").join(sha256.to_string())
    }

    pub fn provenances(&self) -> PathBuf {
        self.root.join("origins")
    }

    pub fn provenance(&self, key: FetchKey) -> PathBuf {
        self.provenances().join(key.to_string())
    }

    pub fn partials(&self) -> PathBuf {
        self.root.join("partial")
    }

    pub fn partial(&self, key: FetchKey) -> PathBuf {
        self.partials().join(key.to_string())
    }

    pub fn partial_table(&self, key: FetchKey) -> PathBuf {
        self.partial(key).with_extension("pieces")
    }

    pub fn staging(&self) -> PathBuf {
        self.root.join("staging")
    }

    /// A new name for something that is renamed into place once it is complete.
    pub fn scratch(&self) -> PathBuf {
        self.staging().join(format!("{:032x}", fastrand::u128(..)))
    }

    pub fn runs(&self) -> PathBuf {
        self.root.join("writing")
    }

    /// The one folder that a writer's Job sees.
    pub fn run(&self, run: &Name) -> PathBuf {
        self.runs().join(run.as_str())
    }

    pub fn run_marker(&self, run: &Name) -> PathBuf {
        self.run(run).with_extension("open")
    }

    pub fn records(&self) -> PathBuf {
        self.root.join("records")
    }

    pub fn records_of(&self, model: &ModelId) -> PathBuf {
        self.records().join(model.to_string())
    }

    pub fn tenant(&self, model: &ModelId) -> PathBuf {
        self.records_of(model).with_extension("tenant")
    }

    pub fn record(&self, model: &ModelId, revision: &str) -> PathBuf {
        self.records_of(model).join(format!("{revision}.json"))
    }

    /// An empty file whose date says when the revision was last read and found intact.
    pub fn scrubbed(&self, model: &ModelId, revision: &str) -> PathBuf {
        self.record(model, revision).with_extension("scrubbed")
    }

    /// A copy of the revision's pin, from which the control plane can restore its own.
    pub fn pin(&self, model: &ModelId, revision: &str) -> PathBuf {
        self.record(model, revision).with_extension("pin")
    }

    pub fn views(&self) -> PathBuf {
        self.root.join("views")
    }

    pub fn endpoint(&self) -> PathBuf {
        self.root.join("endpoint")
    }

    pub fn collections(&self) -> PathBuf {
        self.root.join(modelcache_manifest::Collection::FOLDER)
    }

    pub fn hub_caches(&self) -> PathBuf {
        self.views().join("hub")
    }

    pub fn models(&self) -> PathBuf {
        self.root.join("models")
    }

    pub fn model(&self, model: &ModelId) -> PathBuf {
        self.models().join(model.to_string())
    }

    pub fn revision(&self, model: &ModelId, revision: &str) -> PathBuf {
        self.model(model).join(revision)
    }

    pub fn damaged(&self, model: &ModelId, revision: &str) -> PathBuf {
        self.model(model).join(format!("{DAMAGED}{revision}"))
    }

    pub fn withdrawn(&self, model: &ModelId, revision: &str) -> PathBuf {
        self.model(model).join(format!("{WITHDRAWN}{revision}"))
    }

    pub fn notice(&self, model: &ModelId, revision: &str) -> PathBuf {
        self.model(model)
            .join(modelcache_manifest::notice::file_name(revision))
    }
}
