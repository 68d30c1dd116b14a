//! Sources on a PersistentVolumeClaim, which are written `pvc://claim/path`.

use std::{fmt, str::FromStr};

use crate::{Error, NodeName, RelPath, Result, quoted};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeSource {
    pub claim: String,
    /// A folder or a file. `None` means the whole volume.
    pub path: Option<RelPath>,
}

impl FromStr for VolumeSource {
    type Err = Error;

    /// Parses what follows `pvc://`. The path is taken as it is written, as KServe takes it.
    fn from_str(text: &str) -> Result<Self> {
        let (claim, path) = text.split_once('/').unwrap_or((text, ""));
        // The name of a claim follows the same rule as that of a node.
        let claim: NodeName = claim.parse().map_err(|_| {
            Error::invalid(format!(
                "{} is no claim's name; write pvc://claim/path",
                quoted(claim)
            ))
        })?;

        let parts: Vec<_> = path
            .split('/')
            .filter(|part| !matches!(*part, "" | "."))
            .collect();
        let path = if parts.is_empty() {
            None
        } else {
            Some(parts.join("/").parse()?)
        };
        Ok(Self {
            claim: claim.into(),
            path,
        })
    }
}

impl fmt::Display for VolumeSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pvc://{}", self.claim)?;
        match &self.path {
            Some(path) => write!(f, "/{path}"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Source;

    #[test]
    fn every_spelling_of_a_path_gives_one_source() {
        for (text, canonical) in [
            ("pvc://models", "pvc://models"),
            ("pvc://models/", "pvc://models"),
            ("PVC://models//run 1/./final/", "pvc://models/run 1/final"),
        ] {
            assert_eq!(text.parse::<Source>().unwrap().to_string(), canonical);
        }
        for text in ["pvc://", "pvc://Models/a", "pvc://models/../other"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_writer_gets_the_source_as_it_is_written() {
        let source = Source::of_any_scheme("pvc://models/a/").unwrap();
        assert_eq!(source.expose(), "pvc://models/a/");
    }
}
