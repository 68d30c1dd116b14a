//! A hit is exactly the model that was asked for, however it was spelled.

use std::path::Path;

use crate::harness::*;

#[test]
fn a_similar_name_another_filter_revision_or_namespace_is_a_miss() {
    let sandbox = Sandbox::new();
    let awq = sandbox.model("o/qwen-awq", MIB);
    let filtered = sandbox.model("o/llama", 2 * MIB);
    sandbox.model("o/qwen", 3 * MIB);
    let serve = sandbox.server(&["serve"]);
    serve.assign("qwen-awq", "o/qwen-awq", "default");
    serve.assign_spec(
        "configs",
        json!({ "source": "o/llama", "include": ["*.json"], "nodeGroups": ["default"] }),
    );
    awq.assert_in(serve.ensure(json!({ "name": "qwen-awq" })));
    let configs = serve.ensure(json!({ "name": "configs" }));
    assert_eq!(
        files_in(Path::new(&configs)),
        ["config.json", "sub/config.json"]
    );

    assert_eq!(
        serve.hit(json!({ "source": "o/llama", "include": ["*.json"] })),
        configs
    );
    awq.assert_in(serve.hit(json!({ "source": format!("o/qwen-awq@{}", awq.commit) })));
    assert_eq!(serve.miss(json!({ "source": "o/llama" })), "OtherSelection");
    assert_eq!(
        serve.miss(json!({ "source": "o/qwen-awq", "exclude": ["*.md"] })),
        "OtherSelection"
    );
    for question in [
        json!({ "source": "o/qwen" }),
        json!({ "name": "qwen" }),
        json!({ "source": "o/qwen-awq@v2" }),
        json!({ "source": format!("o/qwen-awq@{}", filtered.commit) }),
        json!({ "source": "o/qwen-awq", "namespace": "other" }),
    ] {
        assert_eq!(serve.miss(question), "NotAssigned");
    }
    filtered.assert_in(serve.ensure(json!({ "source": "o/llama" })));
}

#[test]
fn a_folder_alone_answers_as_exactly() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/qwen-awq", MIB);
    let lookup = |more: &[&str]| {
        sandbox.run(&[&["lookup", "--cache-dir", ".cache/modelcache"], more].concat())
    };
    let filtered = sandbox
        .run(&["pull", "o/qwen-awq", "--exclude", "*.safetensors"])
        .folder();
    assert_eq!(
        lookup(&["o/qwen-awq", "--exclude", "*.safetensors"]).folder(),
        filtered
    );
    lookup(&["o/qwen-awq"]).fails(1, &["OtherSelection"]);
    sandbox.pull("o/qwen-awq");
    model.assert_in(lookup(&["o/qwen-awq"]).folder());
    lookup(&["o/qwen"]).fails(1, &["NotCached"]);
}

#[test]
fn every_spelling_gives_the_same_folder() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let serve = sandbox.server(&["serve"]);
    let pulled = sandbox.pull("hf://o/m");
    let served = serve.ensure(json!({ "source": "hf://o/m" }));
    model.assert_in(&pulled);
    for spelling in [
        "o/m",
        "  o/m \n",
        "hf://o/m/",
        "hf://o/m@main",
        "hf://o/m:main",
        "https://huggingface.co/o/m",
        "https://huggingface.co/o/m/tree/main/",
        "huggingface.co/o/m?library=transformers",
    ] {
        assert_eq!(sandbox.pull(spelling), pulled, "{spelling:?}");
        assert_eq!(
            serve.hit(json!({ "source": spelling })),
            served,
            "{spelling:?}"
        );
    }
}

#[test]
fn a_mirror_under_a_prefix_serves_odd_names_and_revisions() {
    let mut sandbox = Sandbox::new();
    sandbox
        .origin
        .behave(|it| it.prefix = "/artifactory/hub".into());
    sandbox.set("HF_ENDPOINT", &format!("{}/", sandbox.origin.endpoint()));
    let names = [
        "-rf",
        "100% $(x); y.txt",
        "a b/c+d#e?f.bin",
        "back\\slash",
        "模型/重み.bin",
    ];
    let contents = [0, 1, 2, 3, 4].map(|seed| Content::noise(seed, 60_000 * seed as usize + 1));
    sandbox.origin.push(
        "o/m",
        "refs/pr/1",
        &names.into_iter().zip(&contents).collect::<Vec<_>>(),
    );

    let folder = sandbox.pull("o/m@refs/pr/1");
    assert_eq!(files_in(&folder), names);
    assert!(
        names
            .iter()
            .zip(&contents)
            .all(|(name, content)| content.is_in(&folder.join(name)))
    );
    assert_eq!(
        files_in(&sandbox.pull("https://huggingface.co/o/m/blob/refs%2Fpr%2F1/模型/重み.bin")),
        [names[4]]
    );
}

#[test]
fn the_real_client_and_we_read_the_test_origin_and_filters_alike() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    sandbox.origin.behave(|it| it.page_size = Some(2));
    let filters: [&[&str]; 4] = [
        &[],
        &["--include", "*.json"],
        &["--include", "sub/", "--include", "e?pt[xy]"],
        &["--exclude", "config.*"],
    ];
    for (index, filter) in filters.into_iter().enumerate() {
        let theirs = sandbox.path(&format!("hf{index}"));
        sandbox
            .spawn_program(
                "hf",
                &[&["download", "o/m", "--local-dir", &theirs], filter].concat(),
            )
            .finish()
            .succeeds();
        std::fs::remove_dir_all(Path::new(&theirs).join(".cache")).unwrap();
        let ours = sandbox.run(&[&["pull", "o/m"], filter].concat()).folder();
        assert_eq!(files_in(&ours), files_in(Path::new(&theirs)), "{filter:?}");
    }
    model.assert_in(sandbox.path("hf0"));
}
