//! The Hub endpoint without Kubernetes, with the real Hugging Face clients and curl.

mod access;
mod budget;
mod clients;
mod fleet;
mod limits;
mod shared;
mod streaming;
mod verification;

use std::fs;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";
/// The weights of `o/m`.
const FILE: &str = "/o/m/resolve/main/model.safetensors";

/// Pushes a repository that has only weights, and returns their URL's path with their content.
fn weights_in(sandbox: &Sandbox, repo: &str, size: usize) -> (String, Content) {
    let seed = repo.bytes().fold(size as u64, |seed, byte| {
        seed.rotate_left(7) ^ u64::from(byte)
    });
    let weights = Content::noise(seed, size);
    sandbox.origin.push(repo, "main", &[(WEIGHTS, &weights)]);
    (format!("/{repo}/resolve/main/{WEIGHTS}"), weights)
}

#[track_caller]
fn await_bytes_in(file: &str, bytes: usize) {
    eventually("the client has some bytes", || {
        fs::metadata(file).is_ok_and(|found| found.len() >= bytes as u64)
    });
}

/// The requests to the Hub's API so far.
fn api_calls(sandbox: &Sandbox) -> Vec<String> {
    let requests = sandbox.origin.requests().into_iter();
    requests
        .map(|request| request.path)
        .filter(|path| path.starts_with("/api/"))
        .collect()
}
