//! Repositories of a Hugging Face Hub.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use url::Url;

use crate::{
    Error, RelPath, Result, quoted, redact,
    source::{FORMS, decode},
};

const DEFAULT_BRANCH: &str = "main";
const MAX_REVISION_BYTES: usize = 255;
/// What would change the meaning of a canonical `hf://` URI if it stood there unescaped.
const RESERVED: &AsciiSet = &CONTROLS
    .add(b'%')
    .add(b'@')
    .add(b':')
    .add(b' ')
    .add(b'?')
    .add(b'#');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubSource {
    pub repo: String,
    /// A branch, tag or commit.
    pub revision: String,
    /// One file or folder of the repository, instead of all of it.
    pub subpath: Option<RelPath>,
}

impl HubSource {
    fn new(repo: &[&str], revision: &str, subpath: &[&str]) -> Result<Self> {
        let is_name = |part: &&str| {
            (1..=96).contains(&part.len())
                && !part.starts_with('.')
                && part
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        let name = repo.join("/");
        if repo.is_empty() || !repo.iter().all(is_name) {
            return Err(Error::invalid(format!(
                "{} is not a repository name; {FORMS}",
                quoted(&name)
            )));
        }
        if matches!(repo, ["datasets" | "spaces" | "collections", _]) {
            return Err(not_a_model(repo[0]));
        }
        if repo.len() == 1 && !subpath.is_empty() {
            return Err(Error::invalid(format!(
                "{name} lacks its owner; write hf://owner/{name}/path"
            )));
        }
        let revision = decode(revision)?;
        if revision.len() > MAX_REVISION_BYTES
            || revision
                .split('/')
                .any(|part| matches!(part, "" | "." | ".."))
            || revision
                .chars()
                .any(|c| c.is_control() || c.is_whitespace())
        {
            return Err(Error::invalid(format!(
                "{} is not a revision; give a branch, a tag or a commit, or leave it out for {DEFAULT_BRANCH}",
                quoted(&revision)
            )));
        }
        Ok(Self {
            repo: name.trim_end_matches(".git").into(),
            revision: if is_commit(&revision) {
                revision.to_ascii_lowercase()
            } else {
                revision
            },
            subpath: if subpath.is_empty() {
                None
            } else {
                Some(decode(&subpath.join("/"))?.parse()?)
            },
        })
    }

    /// `[models/]owner/model[/path][@revision]`, the Hub's `owner/model@revision/path`, or KServe's `:revision`.
    pub(crate) fn from_short(text: &str) -> Result<Self> {
        let text = text.trim_end_matches('/');
        let (location, revision) = text
            .split_once(['@', ':'])
            .unwrap_or((text, DEFAULT_BRANCH));
        let parts: Vec<_> = location.trim().trim_end_matches('/').split('/').collect();
        let parts = without_repo_type(&parts)?;
        let (repo, subpath) = parts.split_at(parts.len().min(2));
        match split_off_path(revision.trim()) {
            Some((revision, path)) if subpath.is_empty() => Self::new(repo, revision, &[path]),
            _ => Self::new(repo, revision.trim(), subpath),
        }
    }

    /// What huggingface_hub reads in the same text, where that differs. It counts if our revision does not exist.
    ///
    /// To us, `@v1/onnx` names a branch. To it, that is the folder `onnx` at `v1`. To it, `logo@2x.png` is a file.
    pub fn other_reading(&self) -> Option<Self> {
        let (revision, subpath) = match &self.subpath {
            _ if self.revision == DEFAULT_BRANCH
                || self.revision.starts_with("refs/")
                || is_commit(&self.revision) =>
            {
                return None;
            }
            Some(subpath) => (DEFAULT_BRANCH, format!("{subpath}@{}", self.revision)),
            None => self
                .revision
                .split_once('/')
                .map(|(revision, path)| (revision, path.into()))?,
        };
        Some(Self {
            repo: self.repo.clone(),
            revision: revision.into(),
            subpath: Some(subpath.parse().ok()?),
        })
    }

    /// A page or download link of the Hub's website.
    pub(crate) fn from_page(url: &Url) -> Result<Self> {
        let parts: Vec<_> = url
            .path()
            .split('/')
            .filter(|part| !part.is_empty())
            .collect();
        let parts = without_repo_type(&parts)?;
        let is_view = |part: &&str| {
            matches!(
                *part,
                "tree" | "blob" | "blame" | "resolve" | "raw" | "commit" | "commits"
            )
        };
        let has_no_owner = parts.len() > 2 && is_view(&parts[1]) && !is_view(&parts[2]);
        let (repo, rest) = parts.split_at(if has_no_owner { 1 } else { parts.len().min(2) });
        match rest {
            [view, "refs", kind, name, subpath @ ..] if is_view(view) => {
                Self::new(repo, &format!("refs/{kind}/{name}"), subpath)
            }
            [view, revision, subpath @ ..] if is_view(view) => Self::new(repo, revision, subpath),
            [] | ["discussions" | "tree"] => Self::new(repo, DEFAULT_BRANCH, &[]),
            _ => Err(Error::invalid(format!(
                "{} is not the page of a model or of its files; {FORMS}",
                redact(url)
            ))),
        }
    }

    /// Whether `path` is the subpath or lies under it.
    pub fn covers(&self, path: &str) -> bool {
        self.subpath.as_ref().is_none_or(|subpath| {
            path.strip_prefix(subpath.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    }
}

pub fn is_commit(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The parts of a location without the Hub's optional `models/`.
fn without_repo_type<'a>(parts: &'a [&'a str]) -> Result<&'a [&'a str]> {
    match parts {
        ["models", _, _, ..] => Ok(&parts[1..]),
        [kind @ ("kernels" | "buckets"), _, _, ..] => Err(not_a_model(kind)),
        _ => Ok(parts),
    }
}

fn not_a_model(kind: &str) -> Error {
    Error::invalid(format!("{kind} are not supported; name a model: {FORMS}"))
}

/// Splits `revision/path`, unless all of the text could be the name of a branch.
fn split_off_path(text: &str) -> Option<(&str, &str)> {
    if let ["refs", "pr" | "convert", _, path] = text.splitn(4, '/').collect::<Vec<_>>()[..] {
        return Some((&text[..text.len() - path.len() - 1], path));
    }
    text.split_once('/').filter(|(first, path)| {
        let is_escaped = first.to_ascii_uppercase().contains("%2F");
        let is_no_ref = text.len() > MAX_REVISION_BYTES || path.contains(char::is_whitespace);
        *first == DEFAULT_BRANCH || is_commit(first) || is_escaped || is_no_ref
    })
}

impl fmt::Display for HubSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut location = self.repo.clone();
        let mut revision = utf8_percent_encode(&self.revision, RESERVED).to_string();
        match &self.subpath {
            Some(subpath) => {
                location += &format!("/{}", utf8_percent_encode(subpath.as_str(), RESERVED))
            }
            None if split_off_path(&revision).is_some() => revision = revision.replace('/', "%2F"),
            None => {}
        }
        // An owner may be named like a type of repository.
        let parts: Vec<_> = location.split('/').collect();
        let needs_type = without_repo_type(&parts) != Ok(&parts[..]);
        write!(
            f,
            "hf://{}{location}",
            if needs_type { "models/" } else { "" }
        )?;
        if revision == DEFAULT_BRANCH {
            Ok(())
        } else {
            write!(f, "@{revision}")
        }
    }
}
