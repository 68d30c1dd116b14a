//! Tests the steps of the injecting webhook together, without an API server.

use modelcache_manifest::{Digest, ModelKey, PinId, Result, Revision, Verification};
use serde_json::{Value, json};

use super::{
    annotations::{Annotations, CONTAINERS, MODELS},
    json::items,
    limits, pod,
    select::{self, ResolvedModel},
};
use crate::model::{Model, Rollout, Spec, Status};

fn revision(name: &str) -> String {
    PinId(Digest::of(name)).revision()
}

/// Builds a model that serves `v2` and has replaced `v1`. Their commits are forty 2s and forty 1s.
///
/// The model `both` is on the groups `g` and `h`, `far` is on `x`, and any other is on `g`.
fn resolved_model(name: &str) -> ResolvedModel {
    let groups = match name {
        "both" => vec!["g", "h"],
        "far" => vec!["x"],
        _ => vec!["g"],
    };
    let spec = Spec {
        source: "o/m".into(),
        node_groups: groups.into_iter().map(String::from).collect(),
        ..Spec::default()
    };

    let version = |number: &str| Revision {
        pin: PinId(Digest::of(format!("v{number}"))),
        seal: None,
        identity: spec.request().unwrap().identity(),
        commit: Some(number.repeat(40)),
        bytes: 1,
        files: 1,
        verification: Verification::Verified,
        checksums: Default::default(),
    };
    let rollout = Rollout {
        serving: Some(version("2")),
        earlier: vec![version("1")],
        first: Some(version("1").pin),
        ..Rollout::default()
    };

    let model = Model {
        key: ModelKey::parse("", name).unwrap(),
        uid: "u".into(),
        generation: 1,
        spec,
        refresh: String::new(),
    };
    ResolvedModel {
        model,
        status: Status {
            rollout,
            ..Status::default()
        },
        frozen_at: None,
    }
}

/// Returns the spec as the webhook would leave it.
fn admit(annotations: Value, spec: &Value) -> Result<Value> {
    let annotations = Annotations::parse(&annotations)?;
    let models: Vec<_> = annotations
        .models
        .iter()
        .map(|requested| resolved_model(requested.name.as_str()))
        .collect();

    let group = select::group(&annotations, &models)?;
    let selection = select::mounts(&annotations, &models, &group, spec)?;
    pod::inject(spec, &annotations, &selection.mounts, "image")
}

/// The field `future` stands for a field of a newer Kubernetes release.
fn plain_spec() -> Value {
    json!({
        "initContainers": [{ "name": "setup" }],
        "containers": [{ "name": "app" }, { "name": "side" }],
        "future": 1,
    })
}

/// Lists a container's mounts as `<mountPath> <subPath>`.
fn mounts(container: &Value) -> Vec<String> {
    let describe = |mount: &Value| {
        let path = mount["mountPath"].as_str().unwrap();
        let sub_path = mount["subPath"].as_str().unwrap_or_default();
        format!("{path} {sub_path}")
    };
    items(&container["volumeMounts"])
        .iter()
        .map(describe)
        .collect()
}

/// Lists the JSON pointers of everything inside `value`, followed by `pointer`, which is its own.
fn all_pointers(value: &Value, pointer: String) -> Vec<String> {
    let mut pointers = Vec::new();
    for (name, field) in value.as_object().into_iter().flatten() {
        pointers.extend(all_pointers(field, format!("{pointer}/{name}")));
    }
    for (index, item) in items(value).iter().enumerate() {
        pointers.extend(all_pointers(item, format!("{pointer}/{index}")));
    }
    pointers.push(pointer);
    pointers
}

#[test]
fn each_way_to_write_the_list_means_the_same() {
    let admitted = |models: &str| admit(json!({ MODELS: models }), &plain_spec()).unwrap();
    let expected = admitted("a,b");
    assert_eq!(
        mounts(&expected["containers"][1]),
        [
            format!("/mnt/models/a {}", revision("v2")),
            format!("/mnt/models/b {}", revision("v2")),
            "/modelcache/hub ".into()
        ]
    );

    for spelling in [
        " a , b, ",
        "a\r\nb\r\n",
        "- a\n- b\n",
        r#"["a", "b"]"#,
        "a@2222222 b:/mnt/models/b/",
    ] {
        assert_eq!(admitted(spelling), expected, "{spelling:?}");
    }
}

#[test]
fn versions_paths_and_containers_are_as_asked_and_a_second_pass_changes_nothing() {
    let annotations = json!({
        MODELS: format!("both@1111111:/old, both, a@{}", "3".repeat(40)),
        CONTAINERS: "setup,app",
        "modelcache.dev/mount-path": "/w",
        "modelcache.dev/hub-cache": "false",
    });
    let mut spec = plain_spec();
    spec["volumes"] = json!([{ "name": "mine", "persistentVolumeClaim": { "claimName": "a.g" } }]);

    let once = admit(annotations.clone(), &spec).unwrap();
    let expected = [
        format!("/old {}", revision("v1")),
        format!("/w/both {}", revision("v2")),
        format!("/w/a {}", "3".repeat(40)),
    ];
    assert_eq!(mounts(&once["initContainers"][1]), expected);
    assert_eq!(mounts(&once["containers"][0]), expected);
    assert_eq!(once["containers"][1], spec["containers"][1]);
    assert_eq!(once["future"], json!(1));
    assert_eq!(once["volumes"].as_array().unwrap().len(), 2);
    assert_eq!(
        once["containers"][0]["volumeMounts"][2]["name"],
        json!("mine")
    );

    assert_eq!(admit(annotations.clone(), &once).unwrap(), once);

    // A pod that is restored from a backup keeps the revision that it was first given.
    let backup = once.to_string().replace(&revision("v2"), "0123456789ab");
    let restored: Value = serde_json::from_str(&backup).unwrap();
    assert_eq!(admit(annotations, &restored).unwrap(), restored);
}

#[test]
fn a_container_keeps_its_own_hub_settings() {
    let variable = |name, value| json!({ "name": name, "value": value });
    let spec = json!({
        "containers": [
            { "name": "a", "env": [variable("HF_HUB_CACHE", "/mine")] },
            { "name": "b", "env": [variable("HF_HUB_OFFLINE", "0")] },
        ],
    });

    let admitted = admit(json!({ MODELS: "a" }), &spec).unwrap();
    assert_eq!(
        admitted["containers"][0]["env"],
        spec["containers"][0]["env"]
    );
    assert_eq!(
        admitted["containers"][1]["env"],
        json!([
            variable("HF_HUB_OFFLINE", "0"),
            variable("HF_HUB_CACHE", "/modelcache/hub")
        ])
    );
}

#[test]
fn what_could_never_work_is_refused_with_the_cause() {
    let mut spec = plain_spec();
    spec["containers"][0]["volumeMounts"] = json!([{ "name": "data", "mountPath": "/data" }]);
    let assert_refused = |annotations: Value, cause: &str| {
        let message = admit(annotations.clone(), &spec).unwrap_err().message;
        assert!(message.contains(cause), "{annotations}: {message}");
    };

    for (models, cause) in [
        ("", "name 1 to 64 models"),
        ("Qwen/Qwen3-32B", "names a source"),
        ("hf://o/m", "names a source"),
        ("a@main", "belongs in the model's source"),
        ("a@abcdef0", "give the whole commit"),
        ("a:models", "absolute path"),
        ("a:/x/../y", "absolute path"),
        ("a:/$(HOME)", "absolute path"),
        ("a:/mnt/models,b", "overlap"),
        ("a,a", "overlap"),
        ("a:/data", r#""app" has the volume "data""#),
        ("both", "both is on g and h; pick one"),
        ("a,far", "a group in common"),
    ] {
        assert_refused(json!({ MODELS: models }), cause);
    }

    for (annotation, value, cause) in [
        ("modelcache.dev/group", "h", "but a is on g"),
        (CONTAINERS, "ap", "name some of setup, app, side"),
        ("modelcache.dev/hub-cache", "maybe", "\"true\" or"),
    ] {
        assert_refused(json!({ MODELS: "a", annotation: value }), cause);
    }
}

#[test]
fn a_spec_of_any_shape_is_refused_or_edited_without_a_panic() {
    let mut spec = plain_spec();
    spec["containers"][0] = json!({
        "name": "app",
        "env": [{ "name": "A" }],
        "volumeMounts": [{ "name": "v", "mountPath": "/v" }],
    });
    spec["volumes"] = json!([{ "name": "v", "persistentVolumeClaim": { "claimName": "a.g" } }]);
    spec["affinity"] =
        json!({ "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [] } });

    let mut refused = 0;
    for pointer in all_pointers(&spec, String::new()) {
        for replacement in [
            json!(null),
            json!(1),
            json!("x"),
            json!([]),
            json!([1]),
            json!({}),
        ] {
            let mut spec = spec.clone();
            *spec.pointer_mut(&pointer).unwrap() = replacement;
            match pod::check_shape(&spec) {
                Ok(()) => drop(admit(json!({ MODELS: "a" }), &spec)),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 50, "{refused}");
}

#[test]
fn a_review_cannot_grow_without_bound() {
    let spec =
        |containers: usize| json!({ "containers": vec![json!({ "name": "c" }); containers] });
    let models = |count: usize| {
        let list: String = (0..count).map(|index| format!("a:/m{index} ")).collect();
        json!({ MODELS: list })
    };
    let refusal = |annotations: Value, spec: Value| admit(annotations, &spec).unwrap_err().message;

    assert!(admit(models(64), &spec(64)).is_ok());
    assert!(refusal(models(64), spec(65)).contains("split the pod"));
    assert!(refusal(models(65), spec(1)).contains("1 to 64"));

    let too_many_containers = json!({ MODELS: "a", CONTAINERS: "c ".repeat(257) });
    assert!(refusal(too_many_containers, spec(1)).contains("at most"));

    let weight = |containers| limits::weight(spec(containers).to_string().as_bytes());
    assert!(weight(1).unwrap() < weight(20_000).unwrap());
    assert!(weight(30_000).is_err());
}
