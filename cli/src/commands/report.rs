//! Formats the parts of a report that several commands share.

use std::process::ExitCode;

use modelcache_manifest::{Revision, Warning, human};
use modelcache_proto::v1::NodeModel;
use serde_json::{Value, json};

/// The header of a table whose rows come from [`replica_row`].
pub const REPLICA_HEADER: [&str; 9] = [
    "NODE",
    "NAMESPACE",
    "NAME",
    "SOURCE",
    "REVISION",
    "SIZE",
    "USAGE",
    "LAST USED",
    "STATE",
];

pub fn exit_code(succeeded: bool) -> ExitCode {
    if succeeded {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Returns the text of a table cell, which is a dash if `text` is empty.
pub fn or_dash(text: &str) -> String {
    if text.is_empty() {
        return "-".to_owned();
    }
    text.to_owned()
}

pub fn replica_row(node: &str, replica: &NodeModel) -> [String; 9] {
    let source = describe_source(&replica.source, &replica.include, &replica.exclude);
    // The Hub endpoint's files have a commit, and no revision.
    let revision = match replica.revision.as_str() {
        "" => replica.commit.get(..12).unwrap_or_default(),
        revision => revision,
    };
    let state = match replica.state.as_str() {
        "Failed" => format!("{}: {}", replica.reason, replica.message),
        "Fetching" => format!("Fetching, {} so far", human(replica.bytes_done)),
        state => state.to_owned(),
    };
    [
        or_dash(node),
        or_dash(&replica.namespace),
        or_dash(&replica.name),
        or_dash(&source),
        or_dash(revision),
        human(replica.bytes_total),
        or_dash(&replica.usage),
        or_dash(&replica.last_used),
        or_dash(&state),
    ]
}

pub fn describe_source(uri: &str, include: &[String], exclude: &[String]) -> String {
    if include.is_empty() && exclude.is_empty() {
        uri.to_owned()
    } else {
        format!("{uri} (filtered)")
    }
}

/// Counts a revision's files by their kind of checksum, as in `2 by CRC32C, 1 by none`.
pub fn describe_checksums(revision: &Revision) -> String {
    let counts: Vec<_> = revision
        .checksums
        .iter()
        .map(|(kind, files)| format!("{files} by {kind}"))
        .collect();
    counts.join(", ")
}

/// Returns the fields that the JSON reports of `plan` and `pull` share.
pub fn revision_summary(revision: &Revision, warnings: &[Warning]) -> Value {
    let messages: Vec<_> = warnings.iter().map(|warning| &warning.message).collect();
    json!({
        "source": revision.identity.source,
        "commit": revision.commit,
        "revision": revision.pin.revision(),
        "verification": revision.verification,
        "checksums": revision.checksums,
        "bytes": revision.bytes,
        "warnings": messages,
    })
}
