//! A real model from huggingface.co. Only the tests that have `real_hub` in their names leave this
//! machine.

use std::{fs, path::Path};

use crate::harness::*;

pub const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// The patterns of files that have the same weights in other formats.
pub const SPARE: [&str; 5] = ["onnx/*", "openvino/*", "*.bin", "*.h5", "*.ot"];

pub fn sandbox_at_real_hub() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.variables.remove("HF_ENDPOINT");
    let reaches_the_hub = |name: &str| {
        ["SSL_", "HF_HUB_", "REQUESTS_CA"]
            .iter()
            .any(|it| name.starts_with(it))
    };
    sandbox
        .variables
        .extend(std::env::vars().filter(|(name, _)| reaches_the_hub(name)));
    if let Ok(proxy) = std::env::var("HTTPS_PROXY").or_else(|_| std::env::var("https_proxy")) {
        sandbox.set("HTTPS_PROXY", &proxy);
        sandbox.set("NO_PROXY", "127.0.0.0/8");
    }
    sandbox
}

/// Downloads the model with `hf`, and returns the folder, which also has the client's own `.cache`.
pub fn download_with_hf(sandbox: &Sandbox, commit: &str) -> String {
    let folder = sandbox.path("reference");
    let mut download = vec![
        "download",
        MODEL,
        "--revision",
        commit,
        "--local-dir",
        &folder,
    ];
    download.extend(SPARE.iter().flat_map(|pattern| ["--exclude", pattern]));
    sandbox.spawn_program("hf", &download).finish().succeeds();
    folder
}

#[test]
fn a_real_model_reaches_its_group_and_equals_what_hf_downloads() {
    let sandbox = sandbox_at_real_hub();
    let control_plane = sandbox.control_plane();
    let a = sandbox.daemon(&control_plane, "a", "gpu");
    let b = sandbox.daemon(&control_plane, "b", "gpu");
    let other = sandbox.daemon(&control_plane, "c", "cpu");

    control_plane.assign_spec(
        "minilm",
        json!({ "source": format!("hf://{MODEL}"), "exclude": SPARE, "nodeGroups": ["gpu"] }),
    );
    control_plane.wait("minilm", 2).succeeds();
    let status = control_plane.model("minilm")["status"].clone();
    assert_eq!(status["verification"], "Verified");
    assert_eq!(
        condition(&control_plane.model("minilm"), "Warning=True/MissingFiles"),
        None
    );

    let reference = download_with_hf(&sandbox, text(&status["commit"]));
    let mut expected = files_in(Path::new(&reference));
    expected.retain(|name| !name.starts_with(".cache/"));
    assert!(
        expected.contains(&"model.safetensors".into()),
        "{expected:?}"
    );

    let question = json!({ "source": MODEL, "exclude": SPARE });
    for daemon in [&a, &b] {
        let folder = daemon.hit(question.clone());
        assert_eq!(files_in(Path::new(&folder)), expected);
        for name in &expected {
            let read = |folder: &str| fs::read(Path::new(folder).join(name)).unwrap();
            assert!(read(&folder) == read(&reference), "{name} differs");
        }
    }
    assert_eq!(other.miss(question), "NotAssigned");
    assert_eq!(files_in(Path::new(&sandbox.path("c/blobs"))), [""; 0]);
}
