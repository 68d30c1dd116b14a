use std::{collections::HashSet, fmt, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Reason, Result, error::quoted};

const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 32;

/// A file's path inside a model. Joined to any folder, it stays inside that folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RelPath(String);

crate::text_type!(RelPath);

impl RelPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The folders above the file, outermost first.
    pub fn folders(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('/').map(|(end, _)| &self.0[..end])
    }

    /// Refuses paths that cannot share a folder: one listed twice, or one that is both a file and a folder.
    pub fn check_apart<'a>(paths: impl Iterator<Item = &'a RelPath> + Clone) -> Result<()> {
        let clash = |what: String| {
            Error::new(
                Reason::UnsafePath,
                format!("{what}; exclude it, or mend the source"),
            )
        };
        let mut files = HashSet::new();
        if let Some(twice) = paths.clone().find(|path| !files.insert(path.as_str())) {
            return Err(clash(format!(
                "the origin lists {} twice",
                quoted(&twice.0)
            )));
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

fn flaw(text: &str) -> Option<String> {
    let any_part = |test: fn(&str) -> bool| text.split('/').any(test);
    Some(if text.starts_with('/') {
        "it starts with \"/\"".into()
    } else if any_part(|part| part == "..") {
        "it contains \"..\"".into()
    } else if any_part(|part| part.is_empty() || part == ".") {
        "it has an empty or \".\" part".into()
    } else if text.chars().any(char::is_control) {
        "it contains a control character".into()
    } else if text.len() > MAX_PATH_BYTES || any_part(|part| part.len() > MAX_NAME_BYTES) {
        format!(
            "it is longer than {MAX_PATH_BYTES} bytes, or has a part longer than {MAX_NAME_BYTES}"
        )
    } else if text.split('/').count() > MAX_DEPTH {
        format!("it is more than {MAX_DEPTH} levels deep")
    } else {
        return None;
    })
}

impl FromStr for RelPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match flaw(text) {
            None => Ok(Self(text.into())),
            Some(flaw) => Err(Error::new(
                Reason::UnsafePath,
                format!(
                    "the file name {} is not safe: {flaw}; exclude it, or mend the source",
                    quoted(text)
                ),
            )),
        }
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
        fn a_path_is_accepted_exactly_when_the_system_reads_it_as_plain_names(text in r"[./a\\ é\x00\n]{0,8}") {
            let plain: Option<Vec<_>> = Path::new(&text)
                .components()
                .map(|part| if let Component::Normal(name) = part { name.to_str() } else { None })
                .collect();
            let safe = !text.is_empty() && !text.contains(['\0', '\n']) && plain.is_some_and(|p| p.join("/") == text);
            prop_assert_eq!(text.parse::<RelPath>().is_ok(), safe);
        }

        #[test]
        fn clashes_are_found_in_any_order(texts in prop::collection::vec("[ab](-|/[ab]){0,2}", 0..6)) {
            let paths: Vec<RelPath> = texts.iter().map(|text| text.parse().unwrap()).collect();
            let clash = (0..texts.len())
                .any(|i| (0..texts.len()).any(|j| i != j && Path::new(&texts[i]).starts_with(&texts[j])));
            prop_assert_eq!(RelPath::check_apart(paths.iter()).is_err(), clash);
        }
    }
}
