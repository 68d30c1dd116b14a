//! What a user asks for, and whether a cached revision matches it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Digest, Name, Result, Selection, Source, Warning, WarningReason};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub source: Source,
    pub selection: Selection,
    /// The digest of the one selected file.
    pub sha256: Option<Digest>,
    /// Whether the source is one tar or zip to unpack. The selection then applies to the files in
    /// it.
    pub unpack: bool,
    /// Whether a pattern was empty, most likely because a variable was not set. Such a pattern is
    /// ignored, so this is no part of the identity.
    pub has_empty_pattern: bool,
    /// See [`Identity::written_as`].
    pub written_as: Option<String>,
}

/// A request without its secrets, which is safe to show, send and store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub source: String,
    #[serde(flatten)]
    pub selection: Selection,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Digest>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpack: bool,
    /// The URI that was asked for, if only the origin could tell that it means `source`.
    #[serde(default, rename = "writtenAs", skip_serializing_if = "Option::is_none")]
    pub written_as: Option<String>,
}

/// How well a cached revision matches a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    Exact,
    /// The source is the same, but other files are selected from it.
    OtherSelection,
    No,
}

impl Request {
    /// An empty `sha256` means none.
    pub fn parse(
        source: &str,
        include: &[String],
        exclude: &[String],
        sha256: &str,
    ) -> Result<Self> {
        Self::of(source.parse()?, include, exclude, sha256)
    }

    pub fn of(
        source: Source,
        include: &[String],
        exclude: &[String],
        sha256: &str,
    ) -> Result<Self> {
        let selection = Selection::new(include, exclude)?;
        let sha256 = if sha256.trim().is_empty() {
            None
        } else {
            Some(sha256.parse()?)
        };
        let has_empty_pattern = include
            .iter()
            .chain(exclude)
            .any(|pattern| pattern.trim().is_empty());

        Ok(Self {
            source,
            selection,
            sha256,
            unpack: false,
            written_as: None,
            has_empty_pattern,
        })
    }

    pub fn with_unpack(self, unpack: bool) -> Self {
        Self { unpack, ..self }
    }

    /// Returns the include patterns to put in a spec. An empty pattern is passed on, so that the
    /// warning about it reaches the model's status.
    pub fn include(&self) -> Vec<String> {
        let mut patterns = self.selection.include();
        if self.has_empty_pattern {
            patterns.push(String::new());
        }
        patterns
    }

    /// Warns if a pattern was empty.
    pub fn warning(&self) -> Option<Warning> {
        if !self.has_empty_pattern {
            return None;
        }
        let message = "a pattern of include or exclude is empty, and is ignored; \
            remove it, or set its variable";
        Some(Warning::new(WarningReason::UnmatchedPattern, message))
    }

    pub fn identity(&self) -> Identity {
        Identity {
            source: self.source.to_string(),
            selection: self.selection.clone(),
            sha256: self.sha256,
            unpack: self.unpack,
            written_as: self.written_as.clone(),
        }
    }

    /// Returns the name for a model that was requested by its source alone. Folders on disk carry
    /// this name, so the way it is computed must not change.
    pub fn default_name(&self) -> Name {
        let hash_list = |patterns: Vec<String>| Digest::of_fields(patterns).to_string();
        let mut fields = vec![
            self.source.to_string(),
            hash_list(self.selection.include()),
            hash_list(self.selection.exclude()),
            self.sha256.map(String::from).unwrap_or_default(),
        ];
        if self.unpack {
            fields.push("unpack".into());
        }

        let fingerprint = Digest::of_fields(fields);
        Name::slug(self.source.short_name(), &fingerprint.prefix(10))
    }

    /// Whether the request always resolves to the same bytes.
    pub fn is_immutable(&self) -> bool {
        self.sha256.is_some() || self.source.names_a_commit()
    }

    /// Compares this request with a revision that was requested as `held` and resolved to `commit`.
    pub fn matches(&self, held: &Identity, commit: Option<&str>) -> Match {
        let held_at_commit = || held.source.parse::<Source>().ok()?.at_commit(commit?);
        let source = self.source.to_string();
        let is_same_source = source == held.source
            || held.written_as.as_ref() == Some(&source)
            || (self.source.names_a_commit() && held_at_commit().as_ref() == Some(&self.source));
        let asks_for_other_digest = self.sha256.is_some_and(|asked| Some(asked) != held.sha256);

        if !is_same_source || asks_for_other_digest {
            Match::No
        } else if self.selection == held.selection && self.unpack == held.unpack {
            Match::Exact
        } else {
            Match::OtherSelection
        }
    }
}

impl Identity {
    /// Returns the request that this is of, without a URL's secrets.
    pub fn request(&self) -> Result<Request> {
        Ok(Request {
            source: self.source.parse()?,
            selection: self.selection.clone(),
            sha256: self.sha256,
            unpack: self.unpack,
            has_empty_pattern: false,
            written_as: None,
        })
    }

    /// Returns a placeholder for a request that does not parse.
    pub fn malformed() -> Self {
        Self {
            source: "a malformed source".into(),
            selection: Selection::default(),
            sha256: None,
            unpack: false,
            written_as: None,
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)?;
        match (self.unpack, self.selection.is_everything()) {
            (false, true) => Ok(()),
            (false, false) => write!(f, " ({})", self.selection),
            (true, true) => write!(f, " (unpacked)"),
            (true, false) => write!(f, " (unpacked, {})", self.selection),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(source: &str, include: &[String]) -> Request {
        Request::parse(source, include, &[], "").unwrap()
    }

    #[test]
    fn identity_is_exact() {
        let commit = "c".repeat(40);
        let held = request("o/qwen", &[]).identity();
        let ask = |source: &str, include: &[String]| {
            request(source, include).matches(&held, Some(&commit))
        };
        assert_eq!(ask("hf://o/qwen@main", &[]), Match::Exact);
        assert_eq!(ask(&format!("o/qwen@{commit}"), &[]), Match::Exact);
        assert_eq!(ask("o/qwen", &["*.json".into()]), Match::OtherSelection);
        for other in [
            "o/qwen-awq",
            "o/qwe",
            "o/qwen@v2",
            "o/qwen/onnx",
            &format!("o/qwen-awq@{commit}"),
        ] {
            assert_eq!(ask(other, &[]), Match::No, "{other}");
        }
    }

    #[test]
    fn a_digest_in_the_request_must_be_the_one_that_was_checked() {
        let with = |sha256: &str| Request::parse("https://h/f", &[], &[], sha256).unwrap();
        let held = with(&"a".repeat(64)).identity();
        assert_eq!(with("").matches(&held, None), Match::Exact);
        assert_eq!(with(&"A".repeat(64)).matches(&held, None), Match::Exact);
        assert_eq!(with(&"b".repeat(64)).matches(&held, None), Match::No);
    }
}
