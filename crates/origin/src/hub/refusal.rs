//! What the Hub's errors mean, and their remedies.

use modelcache_manifest::{Error, Reason, quoted};
use reqwest::StatusCode;

use crate::http::{Reply, host};

const GATED: &str = "the repository is gated, and we have no access";
const ACCEPT_TERMS: &str =
    "accept its terms on its page, and set HF_TOKEN to a token of that account";

pub fn no_revision(revision: &str) -> Error {
    // Ollama and llama.cpp name a quantisation after the colon.
    let upper = revision.to_ascii_uppercase();
    let bits = ["UD-Q", "UD-IQ", "IQ", "Q", "BF", "F"]
        .iter()
        .find_map(|start| upper.strip_prefix(start));
    let remedy = match bits.is_some_and(|bits| bits.starts_with(|c: char| c.is_ascii_digit())) {
        true => format!(
            "to choose a quantisation, leave it out and include {}",
            quoted(&format!("*{revision}*"))
        ),
        false => "name one of its branches, tags or commits".into(),
    };
    Error::new(
        Reason::RevisionNotFound,
        format!("the repository has no such revision; {remedy}"),
    )
}

pub fn gated() -> Error {
    Error::new(Reason::AccessDenied, format!("{GATED}; {ACCEPT_TERMS}"))
}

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
    let said = &reply.said;
    let denied = |remedy: &str| {
        Error::new(
            Reason::AccessDenied,
            format!("{host} refuses access ({answer}); {remedy}"),
        )
    };
    match (said.code.as_str(), reply.response.status().as_u16()) {
        ("RevisionNotFound", _) => no_revision(""),
        (_, 401 | 403) if said.mentions("fine-grained") => {
            denied("let the token in HF_TOKEN read that repository, in its settings on the Hub")
        }
        (_, 401 | 403) if said.mentions("is disabled") => {
            denied("no token helps, so use another repository")
        }
        (_, 401 | 403) if said.mentions("awaiting") => {
            denied("wait until its authors have approved the request")
        }
        (_, 401 | 403) if said.mentions("invalid credentials") || said.mentions("expired") => {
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
            "the repository is missing or private, or the token is wrong: check the name, and set HF_TOKEN to a token \
             that may read it",
        ),
        _ => reply.unexpected(),
    }
}
