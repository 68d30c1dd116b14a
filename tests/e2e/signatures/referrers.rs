//! The API for referrers, which the test registry lacks. A proxy adds it, as version 1.1 of the OCI
//! distribution spec describes it.

use std::process::Command;

use super::{registries::push, *};
use crate::harness::registry::{MANIFEST, Registry, open_registry};

const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// Gets a manifest or a blob from the real registry.
fn get(url: &str) -> Vec<u8> {
    let accept = format!("accept: {INDEX}, {MANIFEST}");
    let output = Command::new("curl")
        .args(["-sf", "-H", &accept, url])
        .output();
    output.unwrap().stdout
}

/// Describes each manifest that refers to `image`, in the order in which they were pushed.
fn referrers_of(registry: &Registry, image: &str) -> Vec<Value> {
    let manifest = |reference: &str| -> Value {
        let url = format!("{}/v2/team/m/manifests/{reference}", registry.1.url);
        serde_json::from_slice(&get(&url)).unwrap()
    };
    let describe = |entry: &Value| {
        let referrer = manifest(entry["digest"].as_str().unwrap());
        let config_type = &referrer["config"]["mediaType"];
        json!({
            "mediaType": entry["mediaType"],
            "digest": entry["digest"],
            "size": entry["size"],
            "artifactType": referrer.get("artifactType").unwrap_or(config_type),
            "annotations": referrer.get("annotations").unwrap_or(&json!({})),
        })
    };

    let digest = registry
        .0
        .shell(&format!("oras resolve --plain-http {image}"));
    let index = manifest(&digest.trim().replace(':', "-"));
    index["manifests"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect()
}

/// Starts a proxy that lists one referrer on each page, and hides the tags that stand in for the
/// API. `next` gets a page's number, and returns the number that the page links to.
fn with_referrers_api(
    registry: &Registry,
    referrers: Vec<Value>,
    next: fn(usize) -> Option<usize>,
) -> Mock {
    let url = registry.1.url.clone();
    Mock::serve(move |request| {
        let target = request.split(' ').nth(1).unwrap();
        if target.contains("/manifests/sha256-") {
            return Reply::new(404, "");
        }
        if !target.contains("/referrers/") {
            return Reply::file(request, &get(&format!("{url}{target}")));
        }

        let (path, page) = target.split_once("?page=").unwrap_or((target, "0"));
        let page: usize = page.parse().unwrap();
        let index =
            json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [referrers[page]] });
        let reply = Reply::new(200, index.to_string()).with("content-type", INDEX);
        match next(page) {
            Some(next) => reply.with("link", format!("<{path}?page={next}>; rel=\"next\"")),
            None => reply,
        }
    })
}

#[test]
fn a_signature_is_found_on_any_page_of_a_list_that_ends() {
    let (sandbox, _) = with_signed_model();
    let registry = open_registry(&sandbox);
    let image = push(&registry, "v1", "config.json");
    for kind in ["application/spdx+json", "application/vnd.cyclonedx+json"] {
        registry.oras(&["attach", "--artifact-type", kind, &image, "m/config.json"]);
    }
    sandbox.cosign(&image, "team", "");
    let referrers = referrers_of(&registry, &image);
    assert_eq!(referrers.len(), 3);

    let pull = |next: fn(usize) -> Option<usize>| {
        let proxy = with_referrers_api(&registry, referrers.clone(), next);
        let source = format!("{}/team/m:v1", proxy.url.replace("http:", "oci:"));
        run(&sandbox, &["pull", &source, "--signer=team.pem"])
    };
    // The first page alone has no signature.
    assert_refused(pull(|_| None), "SignatureMissing", &[]);
    assert_refused(pull(|_| Some(1)), "OriginMisbehaved", &["never ends"]);
    assert_signed_by(pull(|page| (page < 2).then_some(page + 1)), "team");
}
