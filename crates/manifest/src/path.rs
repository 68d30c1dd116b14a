//! Validated paths of the files inside a model.

use std::{collections::HashSet, fmt, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Reason, Result, error::quoted};

const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 32;
const MAX_FOLDERS: usize = 100_000;

/// A file's path inside a model. Joined to any folder, it stays inside that folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RelPath(String);

crate::text_type!(RelPath);

impl RelPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the paths of the folders above the file, outermost first.
    pub fn folders(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('/').map(|(end, _)| &self.0[..end])
    }

    /// Refuses paths that have more than [`MAX_FOLDERS`] folders between them.
    pub fn check_folder_count<'a>(paths: impl Iterator<Item = &'a RelPath>) -> Result<()> {
        let mut folders = HashSet::new();
        for path in paths {
            folders.extend(path.folders());
            if folders.len() > MAX_FOLDERS {
                let message = "the selected files lie in more than 100,000 folders, which is the \
                               limit; narrow them with include or exclude";
                return Err(Error::new(Reason::TooManyFiles, message));
            }
        }
        Ok(())
    }

    /// Refuses paths that cannot exist side by side: a path that is listed twice, or one that is
    /// both a file and a folder.
    pub fn check_no_clashes<'a>(paths: impl Iterator<Item = &'a RelPath> + Clone) -> Result<()> {
        let clash = |what: String| {
            Error::new(
                Reason::UnsafePath,
                format!("{what}; exclude it, or fix the source"),
            )
        };

        let mut files = HashSet::new();
        for path in paths.clone() {
            if !files.insert(path.as_str()) {
                return Err(clash(format!("the origin lists {} twice", quoted(&path.0))));
            }
        }

        for path in paths {
            if let Some(folder) = path.folders().find(|folder| files.contains(folder)) {
                return Err(clash(format!(
                    "{} is both a file and the folder of {}",
                    quoted(folder),
                    quoted(&path.0)
                )));
            }
        }
        Ok(())
    }
}

/// Explains why `text` is not a safe path. Returns `None` if it is safe.
fn why_unsafe(text: &str) -> Option<String> {
    let any_part = |test: fn(&str) -> bool| text.split('/').any(test);
    if text.starts_with('/') {
        Some("it starts with \"/\"".into())
    } else if any_part(|part| part == "..") {
        Some("it contains \"..\"".into())
    } else if any_part(|part| part.is_empty() || part == ".") {
        Some("it has an empty or \".\" part".into())
    } else if text.chars().any(char::is_control) {
        Some("it contains a control character".into())
    } else if text.len() > MAX_PATH_BYTES || any_part(|part| part.len() > MAX_NAME_BYTES) {
        Some(format!(
            "it is longer than {MAX_PATH_BYTES} bytes, or has a part longer than {MAX_NAME_BYTES}"
        ))
    } else if text.split('/').count() > MAX_DEPTH {
        Some(format!("it is more than {MAX_DEPTH} levels deep"))
    } else {
        None
    }
}

impl FromStr for RelPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(cause) = why_unsafe(text) {
            let message = format!(
                "the file name {} is not safe: {cause}; exclude it, or fix the source",
                quoted(text)
            );
            return Err(Error::new(Reason::UnsafePath, message));
        }
        Ok(Self(text.into()))
    }
}

impl AsRef<Path> for RelPath {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl fmt::Display for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Splits a path into its folder, which is empty or ends in a slash, and its file name.
pub(crate) fn split_folder(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn limits_are_inclusive() {
        assert!("a".repeat(255).parse::<RelPath>().is_ok());
        assert!("a".repeat(256).parse::<RelPath>().is_err());
        assert!(["a"; 32].join("/").parse::<RelPath>().is_ok());
        assert!(["a"; 33].join("/").parse::<RelPath>().is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_path_is_accepted_exactly_when_the_system_reads_it_as_plain_names(
            text in r"[./a\\ é\x00\n]{0,8}"
        ) {
            let plain: Option<Vec<_>> = Path::new(&text)
                .components()
                .map(|part| if let Component::Normal(name) = part { name.to_str() } else { None })
                .collect();
            let safe = !text.is_empty()
                && !text.contains(['\0', '\n'])
                && plain.is_some_and(|names| names.join("/") == text);
            prop_assert_eq!(text.parse::<RelPath>().is_ok(), safe);
        }

        #[test]
        fn clashes_are_found_in_any_order(
            texts in prop::collection::vec("[ab](-|/[ab]){0,2}", 0..6)
        ) {
            let paths: Vec<RelPath> = texts.iter().map(|text| text.parse().unwrap()).collect();
            let clash = (0..texts.len()).any(|i| {
                (0..texts.len()).any(|j| i != j && Path::new(&texts[i]).starts_with(&texts[j]))
            });
            prop_assert_eq!(RelPath::check_no_clashes(paths.iter()).is_err(), clash);
        }
    }
}
