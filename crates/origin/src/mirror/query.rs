//! The questions that a mirror asks the Hub.

use std::{fmt, sync::Arc};

use modelcache_manifest::{Digest, HubName};
use serde::{Deserialize, Serialize};

use super::{Answer, HubToken, Refusal, RepoInfo};

/// A repository with more files is listed one folder at a time, as far as callers ask.
const MAX_FILES_LISTED_AT_ONCE: usize = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RepoKind {
    Model,
    Dataset,
}

/// `Display` gives the start of the path of its files, such as `datasets/owner/name`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repo {
    pub kind: RepoKind,
    pub name: HubName,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Query {
    pub repo: Repo,
    pub subject: Subject,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Subject {
    /// The repository's description at a branch, a tag or a commit.
    Info {
        revision: String,
        /// The query parameters that ask for other fields than the usual ones.
        options: Vec<(String, String)>,
    },
    /// The branches and tags.
    Refs { pull_requests: bool },
    /// The files and folders below `folder`, which is empty for the root.
    Tree {
        commit: String,
        folder: String,
        recursive: bool,
    },
    /// Whether a file may be read. A gated repository shows its listing to everyone.
    Access { commit: String, path: String },
    /// Whether the repository was public when any of its revisions was last described. It is never
    /// asked, and only follows from other answers.
    Visibility,
}

impl Repo {
    pub fn query(&self, subject: Subject) -> Query {
        Query {
            repo: self.clone(),
            subject,
        }
    }

    pub fn info(&self, revision: &str) -> Query {
        self.query(Subject::Info {
            revision: revision.into(),
            options: Vec::new(),
        })
    }

    /// The query whose answer includes this listing. One answer serves all of a small repository.
    pub fn listing(&self, info: &RepoInfo, folder: &str, recursive: bool) -> Query {
        let is_small = info.files <= MAX_FILES_LISTED_AT_ONCE;
        self.query(Subject::Tree {
            commit: info.commit.clone(),
            folder: if is_small { "" } else { folder }.into(),
            recursive: is_small || recursive,
        })
    }

    /// The query whose answer has the entry of a file or a folder.
    pub fn listing_with(&self, info: &RepoInfo, path: &str) -> Query {
        let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
        self.listing(info, folder, false)
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            RepoKind::Model => write!(f, "{}", self.name),
            RepoKind::Dataset => write!(f, "datasets/{}", self.name),
        }
    }
}

impl Query {
    /// Names the answer that the Hub gives to the holder of `token`.
    pub fn id(&self, token: Option<&HubToken>) -> Digest {
        let query = serde_json::to_vec(self).expect("a query is plain data");
        let viewer = token.map(|token| token.fingerprint().0).unwrap_or_default();
        Digest::of_fields([&query[..], &viewer])
    }

    /// The answers to other questions that follow from an answer to this one.
    pub(super) fn implied_by(&self, answer: &Arc<Answer>) -> Vec<(Self, Arc<Answer>)> {
        let mut implied = Vec::new();
        let Subject::Info { revision, options } = &self.subject else {
            return implied;
        };
        // A client asks about the commit next.
        if let Answer::Info(info) = &**answer
            && *revision != info.commit
        {
            implied.push((self.repo.info(&info.commit), answer.clone()));
        }
        let visibility = match &**answer {
            Answer::Info(info) if info.is_public => Some(Answer::Granted),
            Answer::Info(_) => Some(Answer::Refused(Refusal::gated())),
            Answer::Refused(refusal) if options.is_empty() && refusal.is_of_whole_repo() => {
                Some(Answer::Refused(refusal.clone()))
            }
            _ => None,
        };
        implied
            .extend(visibility.map(|answer| (self.repo.query(Subject::Visibility), answer.into())));
        implied
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_repository_has_one_listing_and_a_large_one_has_one_for_each_folder() {
        let repo = Repo {
            kind: RepoKind::Dataset,
            name: "o/d".parse().unwrap(),
        };
        let listing = |files, path| {
            let info = RepoInfo {
                commit: "c".into(),
                is_public: true,
                files,
                json: "".into(),
            };
            match repo.listing_with(&info, path).subject {
                Subject::Tree {
                    folder, recursive, ..
                } => (folder, recursive),
                other => panic!("{other:?}"),
            }
        };
        assert_eq!(listing(3000, "a/b/c"), ("".into(), true));
        assert_eq!(listing(3001, "a/b/c"), ("a/b".into(), false));
        assert_eq!(listing(3001, "README.md"), ("".into(), false));
    }
}
