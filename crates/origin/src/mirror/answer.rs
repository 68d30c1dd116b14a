//! What the Hub answers. Daemons store answers as JSON, and skip one that they cannot parse.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use modelcache_manifest::is_commit;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

use super::{Query, Tree};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    Info(RepoInfo),
    /// JSON that is passed on as it is.
    Text(Arc<str>),
    Tree(Arc<Tree>),
    Granted,
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RepoInfo {
    pub commit: String,
    /// Whether the Hub has said that the repository is neither private nor gated. Some mirrors do
    /// not say.
    pub is_public: bool,
    pub files: usize,
    pub json: Arc<str>,
}

/// A client error of the Hub. Clients choose their exception by its code, and some by its message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub status: u16,
    pub code: String,
    pub message: String,
}

/// An answer, with the time at which the Hub gave it.
#[derive(Clone, Debug)]
pub struct Dated {
    pub answer: Arc<Answer>,
    pub fetched_at: SystemTime,
}

impl Answer {
    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Info(RepoInfo { json, .. }) | Self::Text(json) => json.len(),
            Self::Tree(tree) => tree.bytes(),
            Self::Granted => 0,
            Self::Refused(refusal) => refusal.message.len(),
        }
    }
}

impl RepoInfo {
    /// Returns `None` unless it is a description with a commit.
    pub fn parse(json: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Fields {
            sha: String,
            #[serde(default)]
            private: Value,
            /// It is false, or the kind of approval.
            #[serde(default)]
            gated: Value,
            #[serde(default)]
            disabled: Value,
            siblings: Option<Vec<IgnoredAny>>,
        }

        let fields: Fields = serde_json::from_str(json).ok()?;
        is_commit(&fields.sha).then(|| Self {
            commit: fields.sha.to_ascii_lowercase(),
            is_public: fields.private == false && fields.gated == false && fields.disabled != true,
            files: fields.siblings.map_or(0, |siblings| siblings.len()),
            json: json.into(),
        })
    }
}

impl Refusal {
    pub(super) fn gated() -> Self {
        Self {
            status: 401,
            code: "GatedRepo".into(),
            message: "The repository is no longer public.".into(),
        }
    }

    pub(super) fn is_of_whole_repo(&self) -> bool {
        matches!(self.status, 401 | 403) || self.code == "RepoNotFound"
    }

    /// Whether it says that a folder or a file does not exist. Some mirrors give no code.
    pub fn is_of_missing_entry(&self) -> bool {
        self.status == 404 && matches!(&*self.code, "" | "EntryNotFound")
    }
}

impl Dated {
    pub fn now(answer: Answer) -> Self {
        Self {
            answer: Arc::new(answer),
            fetched_at: SystemTime::now(),
        }
    }

    /// The answers that follow from this one, which is to `query`.
    pub fn implied(&self, query: &Query) -> Vec<(Query, Self)> {
        let fetched_at = self.fetched_at;
        let implied = query.implied_by(&self.answer).into_iter();
        implied
            .map(|(query, answer)| (query, Self { answer, fetched_at }))
            .collect()
    }

    /// A date in the future counts as very old, since the clock has been set back.
    pub fn age(&self) -> Duration {
        self.fetched_at.elapsed().unwrap_or(Duration::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_public_only_if_the_hub_says_so() {
        let is_public = |fields: &str| {
            let json = format!(r#"{{"sha": "{}"{fields}}}"#, "a".repeat(40));
            RepoInfo::parse(&json).unwrap().is_public
        };
        assert!(is_public(r#", "private": false, "gated": false"#));
        for fields in [
            "",
            r#", "private": false"#,
            r#", "private": true, "gated": false"#,
            r#", "private": false, "gated": "auto""#,
            r#", "private": false, "gated": false, "disabled": true"#,
        ] {
            assert!(!is_public(fields), "{fields}");
        }
        assert_eq!(RepoInfo::parse(r#"{"sha": "../x"}"#), None);
    }
}
