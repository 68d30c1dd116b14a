//! Every path of a cache folder. docs/store.md describes them.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use modelcache_manifest::{Digest, ModelKey, Name};

pub const FOLDERS: [&str; 9] =
    ["blobs", "pieces", "origins", "partial", "staging", "writing", "records", "models", "locks"];
/// No namespace can have this name.
const PULLED: &str = "_pulled";

/// Before the name of a revision that is damaged, and out of new pods' reach.
pub const ASIDE: &str = ".damaged-";
/// Before the name of a revision that goes unless a pod turns out to have it.
pub const WITHDRAWN: &str = ".withdrawn-";

/// Where the revisions of one model are published.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Shelf {
    Assigned(ModelKey),
    /// Fetched by `modelcache pull`, and assigned by nobody.
    Pulled(Name),
}

impl Shelf {
    pub(super) fn parse(namespace: &str, name: &str) -> Option<Self> {
        match namespace {
            PULLED => name.parse().ok().map(Self::Pulled),
            _ => ModelKey::parse(namespace, name).ok().map(Self::Assigned),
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

impl fmt::Display for Shelf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace(), self.name())
    }
}

#[derive(Clone)]
pub struct Layout(pub PathBuf);

impl Layout {
    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn format(&self) -> PathBuf {
        self.0.join("format")
    }

    pub fn desired(&self) -> PathBuf {
        self.0.join("desired.json")
    }

    pub fn passport(&self) -> PathBuf {
        self.0.join("passport.json")
    }

    pub fn lock(&self, name: &str) -> PathBuf {
        self.0.join("locks").join(name)
    }

    pub fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    pub fn blob(&self, sha256: Digest) -> PathBuf {
        self.blobs().join(sha256.to_string())
    }

    pub fn table(&self, sha256: Digest) -> PathBuf {
        self.0.join("pieces").join(sha256.to_string())
    }

    pub fn origins(&self) -> PathBuf {
        self.0.join("origins")
    }

    pub fn provenance(&self, fetch_key: Digest) -> PathBuf {
        self.origins().join(fetch_key.to_string())
    }

    pub fn partials(&self) -> PathBuf {
        self.0.join("partial")
    }

    pub fn partial(&self, fetch_key: Digest) -> PathBuf {
        self.partials().join(fetch_key.to_string())
    }

    pub fn partial_table(&self, fetch_key: Digest) -> PathBuf {
        self.partial(fetch_key).with_extension("pieces")
    }

    pub fn staging(&self) -> PathBuf {
        self.0.join("staging")
    }

    /// A new name for something that is renamed into place once it is whole.
    pub fn scratch(&self) -> PathBuf {
        self.staging().join(format!("{:032x}", fastrand::u128(..)))
    }

    pub fn runs(&self) -> PathBuf {
        self.0.join("writing")
    }

    /// The one folder that a writer's Job sees.
    pub fn run(&self, run: &Name) -> PathBuf {
        self.runs().join(run.as_str())
    }

    pub fn run_marker(&self, run: &Name) -> PathBuf {
        self.run(run).with_extension("open")
    }

    pub fn records(&self) -> PathBuf {
        self.0.join("records")
    }

    pub fn records_of(&self, shelf: &Shelf) -> PathBuf {
        self.records().join(shelf.to_string())
    }

    pub fn tenant(&self, shelf: &Shelf) -> PathBuf {
        self.records_of(shelf).with_extension("tenant")
    }

    pub fn record(&self, shelf: &Shelf, revision: &str) -> PathBuf {
        self.records_of(shelf).join(format!("{revision}.json"))
    }

    /// Its date says when the revision was last read and found right.
    pub fn scrubbed(&self, shelf: &Shelf, revision: &str) -> PathBuf {
        self.record(shelf, revision).with_extension("scrubbed")
    }

    pub fn aside(&self, shelf: &Shelf, revision: &str) -> PathBuf {
        self.shelf(shelf).join(format!("{ASIDE}{revision}"))
    }

    pub fn withdrawn(&self, shelf: &Shelf, revision: &str) -> PathBuf {
        self.shelf(shelf).join(format!("{WITHDRAWN}{revision}"))
    }

    pub fn shelves(&self) -> PathBuf {
        self.0.join("models")
    }

    pub fn notice(&self, shelf: &Shelf, revision: &str) -> PathBuf {
        self.shelf(shelf).join(modelcache_manifest::notice::file_name(revision))
    }

    pub fn shelf(&self, shelf: &Shelf) -> PathBuf {
        self.shelves().join(shelf.to_string())
    }
}
