//! The admission webhooks for pods.
//!
//! | Module | Does |
//! | --- | --- |
//! | `handler` | Receives a review over HTTP, within the `limits`, and passes it to a webhook |
//! | `review` | The request and the response, as the API server writes and reads them |
//! | `inject` | The webhook that gives a labelled pod its models |
//! | `annotations`, `select`, `pod` | The steps of `inject`: parse, choose and edit |
//! | `group`, `node_terms` | Choose among several groups, by the nodes that the pod asks for |
//! | `collections` | Finds the group and the claim for a collection |
//! | `hold` | Finds what holds a pod to the revision of its owner's other pods |
//! | `claim` | Finds the claim that a new pod can use |
//! | `init_containers`, `affinity` | What `pod` adds apart from the mounts |
//! | `read_only` | The webhook that sets `readOnly` and the usable claim where a pod mounts a model |
//! | `compile_cache` | The webhook that gives an annotated pod a folder for its kernels |
//! | `hub` | The webhook that points an annotated pod at the Hub endpoint |
//! | `json`, `patch` | Read and edit the lists in a pod's JSON, and describe the edits |
//!
//! The API server does not authenticate itself, so any pod can call the webhooks, for any
//! namespace. Every request is therefore treated as untrusted, and no response contains a list of
//! models, a source or a status message.
//!
//! Reviews are answered concurrently. The webhooks store nothing, so a crash loses only the reviews
//! that are in progress.

mod affinity;
mod annotations;
mod claim;
mod collections;
mod compile_cache;
mod group;
mod handler;
mod hold;
mod hub;
mod init_containers;
mod inject;
mod json;
mod limits;
mod node_terms;
mod patch;
mod pod;
mod read_only;
mod review;
mod select;
#[cfg(test)]
mod tests;

pub use self::{
    annotations::split_list,
    handler::routes,
    init_containers::WaitSettings,
    inject::{no_model_phrase, wait_settings},
};
