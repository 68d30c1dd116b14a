//! A model that cannot be loaded is published with a warning, and one that can be loaded gets no
//! warning.

use std::{collections::BTreeMap, fs};

use crate::harness::*;

const WRITER: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/e2e/harness/weights.py"
);
const INDEX: &str = r#"{"weight_map": {"a": "layers-0.safetensors", "b": "layers-1.safetensors"}}"#;

type Files = BTreeMap<String, Vec<u8>>;

fn push(sandbox: &Sandbox, files: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Vec<u8>>)>) {
    let files: Vec<_> = files
        .into_iter()
        .map(|(name, content)| (name, Content::new(content)))
        .collect();
    sandbox.origin.push(
        "o/m",
        "main",
        &files
            .iter()
            .map(|(name, content)| (name.as_ref(), content))
            .collect::<Vec<_>>(),
    );
}

/// Runs a command, and returns its warnings, except for the advice about formats. Checks that the
/// log has as many warnings as the report.
fn warnings(sandbox: &Sandbox, command: &str, filters: &[&str]) -> Vec<String> {
    let ran = sandbox
        .run(&[&[command, "o/m", "--output", "json"], filters].concat())
        .succeeds();
    let all: Vec<String> = serde_json::from_value(ran.json()["warnings"].clone()).unwrap();
    assert_eq!(
        ran.stderr.matches("warning: ").count(),
        all.len(),
        "{}",
        ran.stderr
    );
    all.into_iter()
        .filter(|warning| !warning.contains("formats"))
        .collect()
}

#[test]
fn files_from_the_formats_own_writers_are_checked_for_what_they_refer_to() {
    let sandbox = Sandbox::new();
    sandbox
        .spawn_program("weights-python", &[WRITER, "made"])
        .finish()
        .succeeds();
    let read = |name: String| {
        (
            name.clone(),
            fs::read(sandbox.path(&format!("made/{name}"))).unwrap(),
        )
    };
    let whole: Files = files_in(sandbox.path("made").as_ref())
        .into_iter()
        .map(read)
        .collect();
    let after = |change: &dyn Fn(&mut Files), filters: &[&str]| {
        let mut files = whole.clone();
        change(&mut files);
        push(&sandbox, files);
        warnings(&sandbox, "pull", filters).concat()
    };
    assert_eq!(after(&|_| (), &[]), "");

    for name in ["onnx/a", "onnx/b"] {
        let lacking = format!("lacks \"{name}\", which \"onnx/model.onnx\" refers to");
        assert_says(&after(&|files| drop(files.remove(name)), &[]), &[&lacking]);
        assert_says(&after(&|_| (), &["--exclude", name]), &[&lacking]);
    }
    let shard = "m-00001-of-00002.gguf";
    assert_says(
        &after(&|files| drop(files.remove(shard)), &[]),
        &["only 1 of the 2 shards"],
    );
    let renamed = after(
        &|files| drop(files.insert("m.gguf".into(), whole[shard].clone())),
        &[],
    );
    assert_says(&renamed, &["\"m.gguf\" is one of 2 shards"]);
    for name in ["model.safetensors", shard, "onnx/model.onnx", "onnx/b"] {
        for length in [20, whole[name].len() - 100] {
            let cut = after(&|files| files.get_mut(name).unwrap().truncate(length), &[]);
            assert_says(&cut, &[&format!("\"{name}\" is cut off")]);
        }
    }
}

#[test]
fn plan_and_pull_both_tell_of_indexes_pointers_and_patterns() {
    let sandbox = Sandbox::new();
    let pointer = format!(
        "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 4000000000\n",
        "a".repeat(64)
    );
    let index = "model.safetensors.index.json";
    let quantised = [
        ("config.json", "{}"),
        ("m-Q8_0.gguf", "w"),
        ("m-F16.gguf", "w"),
    ];
    for (files, filters, said) in [
        (
            &[(index, INDEX), ("layers-0.safetensors", "w")][..],
            &[][..],
            "lacks \"layers-1.safetensors\"",
        ),
        (
            &[
                (
                    "pytorch_model.bin.index.json",
                    r#"{"weight_map": {"a": "a.bin"}}"#,
                ),
                ("a.bin", "w"),
            ],
            &["--include", "*.json"],
            "lacks \"a.bin\"",
        ),
        (&[(index, &INDEX[..30])], &[], "cannot be checked"),
        (
            &[("model.safetensors", &pointer)],
            &[],
            "is a Git LFS pointer",
        ),
        (
            &quantised,
            &["--exclude", "*Q8_0*,*F16*"],
            "each alternative as a pattern of its own",
        ),
        (
            &quantised,
            &["--exclude", "F16.gguf"],
            "as \"*F16.gguf*\" would",
        ),
        (
            &quantised,
            &["--include", "*.json", "--include", "*Q4*"],
            "no file matches the pattern \"*Q4*\"",
        ),
        (&quantised, &["--include", ""], "is empty"),
        (
            &quantised,
            &["--exclude", "*.gguf"],
            "exclude drops all weights",
        ),
    ] {
        push(&sandbox, files.iter().copied());
        for command in ["plan", "pull", "pull"] {
            let found = warnings(&sandbox, command, filters);
            assert!(
                matches!(&found[..], [one] if one.contains(said)),
                "{command} {filters:?}: {found:?}"
            );
        }
    }
    assert_eq!(warnings(&sandbox, "pull", &["--exclude", "*F16*"]), [""; 0]);
}

#[test]
fn a_warning_is_a_condition_that_outlasts_its_node_and_goes_once_it_is_mended() {
    let sandbox = Sandbox::new();
    let mut files = vec![
        ("model.safetensors.index.json", INDEX),
        ("layers-0.safetensors", "w"),
    ];
    push(&sandbox, files.clone());
    let mut control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.assign("m", "o/m", "default");
    assert_says(
        &control_plane.wait("m", 1).succeeds().stderr,
        &["warning: ", "lacks \"layers-1.safetensors\""],
    );
    assert_says(
        &control_plane.await_condition("m", "Warning=True/MissingFiles"),
        &["layers-1.safetensors"],
    );
    assert_eq!(
        control_plane
            .metric("modelcache_model_conditions{condition=\"Warning\",reason=\"MissingFiles\"}"),
        1
    );

    daemon.process.terminate();
    control_plane.process.terminate();
    control_plane.start_again();
    control_plane.await_condition("m", "Warning=True/MissingFiles");

    daemon.start_again();
    files.push(("layers-1.safetensors", "w"));
    push(&sandbox, files);
    for (exclude, said) in [("*.md", "no file matches"), ("", "is empty")] {
        control_plane.assign_spec(
            "m",
            json!({ "source": "o/m", "nodeGroups": ["default"], "exclude": [exclude] }),
        );
        control_plane.wait("m", 1).succeeds();
        assert_says(
            &control_plane.await_condition("m", "Warning=True/UnmatchedPattern"),
            &[said],
        );
    }
    control_plane.assign("m", "o/m", "default");
    control_plane.wait("m", 1).succeeds();
    control_plane.await_condition("m", "Warning=False/AsExpected");
}

#[test]
fn a_model_that_the_release_published_gets_its_warning_and_stays() {
    let sandbox = Sandbox::new();
    push(&sandbox, [("model.safetensors.index.json", INDEX)]);
    let mut server = sandbox.server_of(RELEASED, &["serve"]);
    server.cache("m", 1);
    let folder = server.hit(json!({ "name": "m" }));
    server.process.terminate();
    server.start_again_as(BINARY);
    server.await_condition("m", "Warning=True/MissingFiles");
    assert_eq!(server.hit(json!({ "name": "m" })), folder);
}
