use modelcache_manifest::{Digest, ModelKey, PinId, Revision, Verification};

use super::{annotations::Annotations, select::ResolvedModel, *};
use crate::model::{Model, Rollout, Spec, Status};

fn revision(name: &str) -> String {
    PinId(Digest::of(name)).revision()
}

/// It serves `v2`, and has replaced `v1`. Their commits are forty 2s and forty 1s.
fn offered(name: &str, groups: &[&str]) -> ResolvedModel {
    let spec = Spec {
        source: "o/m".into(),
        node_groups: groups.iter().map(|it| it.to_string()).collect(),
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

fn admit(annotations: Value, spec: &Value) -> Result<Value> {
    let annotations = Annotations::parse(&annotations)?;
    let groups = |name: &str| {
        if name == "both" {
            &["g", "h"][..]
        } else if name == "far" {
            &["x"]
        } else {
            &["g"]
        }
    };
    let offered: Vec<_> = annotations
        .models
        .iter()
        .map(|wish| offered(wish.name.as_str(), groups(wish.name.as_str())))
        .collect();
    let (mounts, _) = select::mounts(
        &annotations,
        &offered,
        &select::group(&annotations, &offered)?,
        &json!({ "spec": spec }),
    )?;
    pod::inject(spec, &annotations, &mounts, "image")
}

fn plain() -> Value {
    json!({ "initContainers": [{ "name": "setup" }], "containers": [{ "name": "app" }, { "name": "side" }], "future": 1 })
}

fn mounts(container: &Value) -> Vec<String> {
    let show = |it: &Value| {
        format!(
            "{} {}",
            it["mountPath"].as_str().unwrap(),
            it["subPath"].as_str().unwrap_or_default()
        )
    };
    container["volumeMounts"]
        .as_array()
        .into_iter()
        .flatten()
        .map(show)
        .collect()
}

#[test]
fn each_way_to_write_the_list_means_the_same() {
    let admitted = |models: &str| admit(json!({ annotations::MODELS: models }), &plain()).unwrap();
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
        annotations::MODELS: format!("both@1111111:/old, both, a@{}", "3".repeat(40)),
        annotations::CONTAINERS: "setup,app",
        "modelcache.dev/mount-path": "/w",
        "modelcache.dev/hub-cache": "false",
    });
    let mut spec = plain();
    spec["volumes"] = json!([{ "name": "mine", "persistentVolumeClaim": { "claimName": "a.g" } }]);
    let once = admit(annotations.clone(), &spec).unwrap();
    let expected = [
        format!("/old {}", revision("v1")),
        format!("/w/both {}", revision("v2")),
        format!("/w/a {}", "3".repeat(40)),
    ];
    assert_eq!(
        (
            mounts(&once["initContainers"][1]),
            mounts(&once["containers"][0])
        ),
        (expected.to_vec(), expected.to_vec())
    );
    assert_eq!(
        (&once["containers"][1], &once["future"]),
        (&spec["containers"][1], &json!(1))
    );
    assert_eq!(
        (
            once["volumes"].as_array().unwrap().len(),
            &once["containers"][0]["volumeMounts"][2]["name"]
        ),
        (2, &json!("mine"))
    );
    assert_eq!(admit(annotations.clone(), &once).unwrap(), once);

    let restored: Value =
        serde_json::from_str(&once.to_string().replace(&revision("v2"), "0123456789ab")).unwrap();
    assert_eq!(admit(annotations, &restored).unwrap(), restored);
}

#[test]
fn a_container_keeps_its_own_hub_settings() {
    let variable = |name, value| json!({ "name": name, "value": value });
    let spec = json!({ "containers": [{ "name": "a", "env": [variable("HF_HUB_CACHE", "/mine")] }, { "name": "b", "env": [variable("HF_HUB_OFFLINE", "0")] }] });
    let admitted = admit(json!({ annotations::MODELS: "a" }), &spec).unwrap();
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
    let mut spec = plain();
    spec["containers"][0]["volumeMounts"] = json!([{ "name": "data", "mountPath": "/data" }]);
    for (models, other, cause) in [
        ("", ("", ""), "name 1 to 64 models"),
        ("Qwen/Qwen3-32B", ("", ""), "names a source"),
        ("hf://o/m", ("", ""), "names a source"),
        ("a@main", ("", ""), "belongs in the model's source"),
        ("a@abcdef0", ("", ""), "give the whole commit"),
        ("a:models", ("", ""), "absolute path"),
        ("a:/x/../y", ("", ""), "absolute path"),
        ("a:/$(HOME)", ("", ""), "absolute path"),
        ("a:/mnt/models,b", ("", ""), "overlap"),
        ("a,a", ("", ""), "overlap"),
        ("a:/data", ("", ""), r#""app" has the volume "data""#),
        ("both", ("", ""), "both is on g and h; pick one"),
        ("a,far", ("", ""), "a group in common"),
        ("a", ("modelcache.dev/group", "h"), "but a is on g"),
        (
            "a",
            (annotations::CONTAINERS, "ap"),
            "name some of setup, app, side",
        ),
        ("a", ("modelcache.dev/hub-cache", "maybe"), "\"true\" or"),
    ] {
        let message = admit(
            json!({ annotations::MODELS: models, other.0: other.1 }),
            &spec,
        )
        .unwrap_err()
        .message;
        assert!(message.contains(cause), "{models}: {message}");
    }
}

#[test]
fn a_spec_of_any_shape_is_refused_or_edited_without_a_panic() {
    let mut spec = plain();
    spec["containers"][0] = json!({ "name": "app", "env": [{ "name": "A" }], "volumeMounts": [{ "name": "v", "mountPath": "/v" }] });
    spec["volumes"] = json!([{ "name": "v", "persistentVolumeClaim": { "claimName": "a.g" } }]);
    spec["affinity"] =
        json!({ "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [] } });
    fn places(value: &Value, pointer: String) -> Vec<String> {
        let fields = value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, inner)| (name.clone(), inner));
        let items = pod::items(value)
            .iter()
            .enumerate()
            .map(|(index, inner)| (index.to_string(), inner));
        let inner = fields
            .chain(items)
            .flat_map(|(name, inner)| places(inner, format!("{pointer}/{name}")));
        inner.chain([pointer.clone()]).collect()
    }
    let mut refused = 0;
    for place in places(&spec, String::new()) {
        for other in [
            json!(null),
            json!(1),
            json!("x"),
            json!([]),
            json!([1]),
            json!({}),
        ] {
            let mut spec = spec.clone();
            *spec.pointer_mut(&place).unwrap() = other;
            match check_shape(&json!({ "spec": spec })) {
                Ok(()) => drop(admit(json!({ annotations::MODELS: "a" }), &spec)),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 50, "{refused}");
}

#[test]
fn a_review_cannot_grow_without_bound() {
    let pod = |containers: usize| json!({ "containers": vec![json!({ "name": "c" }); containers] });
    let models = |count: usize| {
        (0..count)
            .map(|index| format!("a:/m{index} "))
            .collect::<String>()
    };
    let refusal = |annotations, spec| admit(annotations, &spec).unwrap_err().message;
    assert!(admit(json!({ annotations::MODELS: models(64) }), &pod(64)).is_ok());
    assert!(refusal(json!({ annotations::MODELS: models(64) }), pod(65)).contains("split the pod"));
    assert!(refusal(json!({ annotations::MODELS: models(65) }), pod(1)).contains("1 to 64"));
    assert!(
        refusal(
            json!({ annotations::MODELS: "a", annotations::CONTAINERS: "c ".repeat(257) }),
            pod(1)
        )
        .contains("at most")
    );

    let weight = |containers| limits::weight(pod(containers).to_string().as_bytes());
    assert!(weight(1).unwrap() < weight(20_000).unwrap() && weight(30_000).is_err());
}
