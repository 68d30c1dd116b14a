//! `modelcache convert`, which turns KServe's manifests into modelcache's.

use crate::harness::*;

pub const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/e2e/kserve.yaml");

#[test]
fn each_kind_is_converted_and_what_is_lost_is_named() {
    let ran = Sandbox::new()
        .run(&["convert", SAMPLE, "--output", "json"])
        .succeeds();
    let items = ran.json()["items"].clone();
    assert_eq!(
        items[0]["spec"]["storage"],
        json!({ "limit": "1.7T", "local": { "path": "/srv/models/modelcache" } })
    );
    assert_says(
        &items[0]["spec"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
            .to_string(),
        &["NVIDIA-A100"],
    );
    assert_eq!(items[1]["kind"], "ClusterCachedModel");
    assert_eq!(
        items[1]["spec"],
        json!({
            "source": "hf://meta-llama/Llama-3.1-8B:main",
            "nodeGroups": ["workers"],
            "namespaceSelector": {},
        })
    );
    assert_eq!(
        items[2]["metadata"],
        json!({ "name": "tuned", "namespace": "default", "labels": { "owner": "search" } })
    );
    assert_eq!(
        (&items[2]["spec"]["serviceAccountName"], &items[3]),
        (&json!("reader"), &Value::Null)
    );
    assert_says(
        &ran.stderr,
        &[
            "named llama-3-1-",
            "modelSize is not",
            "spec.storage is not",
            "spec.priority is not",
            r#"Secret "minio": left out"#,
        ],
    );
    assert!(!format!("{ran:?}").contains("hunter2"));
}

#[test]
fn however_the_file_was_saved_the_result_is_the_same_or_the_cause_is_named() {
    let sandbox = Sandbox::new();
    let sample = std::fs::read_to_string(SAMPLE).unwrap();
    let convert = |content: &[u8]| sandbox.run(&["convert", &sandbox.write("given", content)]);
    let expected = convert(sample.as_bytes()).succeeds().stdout;
    let list =
        json!({ "kind": "List", "items": serde_saphyr::from_multiple::<Value>(&sample).unwrap() });
    let wide: Vec<_> = format!("\u{feff}{}", sample.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for saved in [
        wide,
        format!("---\n# ours\n---\n{sample}---\n").into(),
        format!("{list:#}").into(),
    ] {
        assert_eq!(convert(&saved).succeeds().stdout, expected);
    }
    let many = convert(format!("{}{sample}", "{kind: Other}\n---\n".repeat(2000)).as_bytes());
    assert_eq!(many.succeeds().stdout, expected);
    convert(b"a: \xe4").fails(2, &["given", "not valid UTF-8"]);
    convert(b"").fails(2, &["nothing was converted"]);
    assert!(
        !convert(b"a: hunter2\n\tb: [")
            .fails(2, &["neither YAML nor JSON", "line 1"])
            .stderr
            .contains("hunter2")
    );
    convert("[".repeat(100_000).as_bytes()).fails(2, &["neither YAML nor JSON"]);
    sandbox
        .run(&["convert", "absent.yaml"])
        .fails(2, &["absent.yaml", "check the path"]);
}

#[test]
fn an_archive_gets_unpack_and_each_uri_that_we_read_differently_gets_a_note() {
    let sandbox = Sandbox::new();
    for (uri, unpack, note) in [
        ("s3://b/runs/1/model.tgz", true, "unpack is set"),
        (
            "https://acct.blob.core.windows.net/c/model.zip",
            true,
            "unpack is set",
        ),
        (
            "https://files.example.test/model.tar.gz?sig=x",
            true,
            "unpack is set",
        ),
        (
            "https://files.example.test/download?path=/v1/model.zip",
            true,
            "unpack is set",
        ),
        (
            "https://git.example.test/team/repo.git",
            false,
            "KServe clones",
        ),
        ("https://huggingface.co/o/m.git", false, "KServe clones"),
        (
            "https://acct.file.core.windows.net/share/model/",
            false,
            "Azure Files",
        ),
        (
            "https://acct.z20.blob.storage.azure.net/box/model/",
            false,
            "az://",
        ),
        (
            "https://acct.blob.core.windows.net/box/model?sv=1&sig=x",
            false,
            "az://",
        ),
        ("https://files.example.test/w.bin.gz", false, "decompresses"),
        (
            "https://files.example.test/models/4711",
            false,
            "as the server does",
        ),
        ("s3://b/m?x", false, "end the key"),
        ("pvc://claim/m", false, "a Job copies the claim"),
        ("s3://b/m", false, ""),
        ("hf://o/m:v1", false, ""),
        ("oci+native://ghcr.io/o/m:v1", false, ""),
        ("https://files.example.test/w.bin", false, ""),
    ] {
        let given = json!({
            "kind": "LocalModelNamespaceCache",
            "metadata": { "name": "m" },
            "spec": { "sourceModelUri": uri, "nodeGroups": ["g"] },
        });
        let ran = sandbox
            .run(&[
                "convert",
                &sandbox.write("given", given.to_string()),
                "--output",
                "json",
            ])
            .succeeds();
        assert_eq!(
            ran.json()["items"][0]["spec"]["unpack"] == true,
            unpack,
            "{uri}"
        );
        assert!(
            ran.stderr.contains(note) && ran.stderr.is_empty() == note.is_empty(),
            "{uri}: {}",
            ran.stderr
        );
    }
}
