//! The warnings that several checks give.

use crate::{Warning, WarningReason, quoted};

pub fn broken(path: &str, defect: &str) -> Warning {
    Warning::new(
        WarningReason::BrokenFile,
        format!("{} {defect}; replace it at the origin", quoted(path)),
    )
}

pub fn missing(what: String) -> Warning {
    let remedy = "select all of it, or add what the origin lacks";
    Warning::new(
        WarningReason::MissingFiles,
        format!("{what}, so it may not load; {remedy}"),
    )
}
