//! Turns the Hub's unsuccessful replies into errors with remedies.

use modelcache_manifest::{Error, Reason, quoted};
use reqwest::StatusCode;

use crate::{failure::host, http::Reply};

const GATED: &str = "the repository is gated, and we have no access";
const ACCEPT_TERMS: &str =
    "accept its terms on its page, and set HF_TOKEN to a token of that account";

pub fn revision_not_found(revision: &str) -> Error {
    let remedy = if is_quantisation(revision) {
        format!(
            "to choose a quantisation, leave it out and include {}",
            quoted(&format!("*{revision}*"))
        )
    } else {
        "name one of its branches, tags or commits".into()
    };
    let message = format!("the repository has no such revision; {remedy}");
    Error::new(Reason::RevisionNotFound, message)
}

/// Whether the revision looks like a quantisation, such as `Q4_K_M`. Ollama and llama.cpp name one
/// after the colon, where we expect a revision.
fn is_quantisation(revision: &str) -> bool {
    let upper = revision.to_ascii_uppercase();
    let bits = ["UD-Q", "UD-IQ", "IQ", "Q", "BF", "F"]
        .iter()
        .find_map(|prefix| upper.strip_prefix(prefix));
    bits.is_some_and(|bits| bits.starts_with(|c: char| c.is_ascii_digit()))
}

pub fn gated() -> Error {
    Error::new(Reason::AccessDenied, format!("{GATED}; {ACCEPT_TERMS}"))
}

/// Like [`refusal`], but for a file that was listed, so a 404 means that the file is missing.
pub fn file_refusal(reply: &Reply) -> Error {
    if reply.response.status() != StatusCode::NOT_FOUND {
        return refusal(reply);
    }

    let remedy = "exclude it, refresh the model, or check that HF_TOKEN may still read it";
    let message = format!(
        "{} has no such file, though it was listed ({}); {remedy}",
        host(&reply.url),
        reply.answer()
    );
    Error::new(Reason::SourceNotFound, message).concerning_credentials()
}

pub fn refusal(reply: &Reply) -> Error {
    let host = host(&reply.url);
    let answer = reply.answer();
    let explanation = &reply.explanation;
    let denied = |remedy: &str| {
        let message = format!("{host} refuses access ({answer}); {remedy}");
        Error::new(Reason::AccessDenied, message)
    };

    match (explanation.code.as_str(), reply.response.status().as_u16()) {
        ("RevisionNotFound", _) => revision_not_found(""),
        (_, 401 | 403) if explanation.mentions("fine-grained") => {
            denied("let the token in HF_TOKEN read that repository, in its settings on the Hub")
        }
        (_, 401 | 403) if explanation.mentions("is disabled") => {
            denied("no token helps, so use another repository")
        }
        (_, 401 | 403) if explanation.mentions("awaiting") => {
            denied("wait until its authors have approved the request")
        }
        (_, 401 | 403)
            if explanation.mentions("invalid credentials") || explanation.mentions("expired") =>
        {
            denied("set HF_TOKEN to a token that is valid")
        }
        ("GatedRepo", _) => Error::new(
            Reason::AccessDenied,
            format!("{GATED} ({answer}); {ACCEPT_TERMS}"),
        ),
        ("EgressLimitReached", _) | (_, 402) => {
            denied("raise the account's download allowance, or wait for a new one")
        }
        ("RepoNotFound", _) | (_, 404) => {
            let remedy = "check the name, and set HF_TOKEN if it is private";
            let message =
                format!("{host} has no such repository, or it is private ({answer}); {remedy}");
            Error::new(Reason::SourceNotFound, message).concerning_credentials()
        }
        (_, 401 | 403) => denied(
            "the repository is missing or private, or the token is wrong: \
             check the name, and set HF_TOKEN to a token that may read it",
        ),
        _ => reply.unexpected(),
    }
}
