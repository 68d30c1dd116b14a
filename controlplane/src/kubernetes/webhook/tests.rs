//! Tests the steps of the injecting webhook together, without an API server.

use modelcache_manifest::{Digest, ModelKey, PinId, Result, Revision, Verification};
use serde_json::{Value, json};

use super::{
    annotations::{Annotations, CONTAINERS, MODELS},
    claim::UsableClaim,
    group::{self, Candidate},
    hold::{self, Hold},
    init_containers::WaitSettings,
    json::items,
    limits, pod,
    select::{ResolvedModel, Selector},
};
use crate::model::{Model, Promotion, Rollout, Spec, Status};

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
        is_uploaded: false,
    };
    let rollout = Rollout {
        serving: Some(version("2")),
        earlier: vec![version("1")],
        first: Some(version("1").pin),
        promotions: [("2", 100), ("1", 0)]
            .map(|(number, at)| Promotion {
                pin: version(number).pin,
                at,
                groups: Default::default(),
            })
            .into(),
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
    admit_held(annotations, spec, None)
}

fn admit_held(annotations: Value, spec: &Value, hold: Option<&Hold>) -> Result<Value> {
    let annotations = Annotations::parse(&annotations)?;
    let models: Vec<_> = annotations
        .models
        .iter()
        .map(|requested| resolved_model(requested.name.as_str()))
        .collect();

    let group = &group::names(&annotations, &models)?[0];
    let mut selector = Selector {
        group,
        spec,
        hold,
        warnings: &mut Vec::new(),
    };
    let mut mounts = Vec::new();
    for (requested, resolved) in annotations.models.iter().zip(&models) {
        let claim = UsableClaim {
            name: format!("{}.{group}", requested.name),
            object: None,
        };
        mounts.push(selector.mount(requested, resolved, claim)?);
    }
    pod::inject(spec, &annotations, &mounts, &WaitSettings::default())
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

    // A restored pod keeps the revision that it was first given, if the model knows that.
    let restored_with = |first: &str| {
        let backup = once.to_string().replace(
            &format!("{}:/w/both", revision("v2")),
            &format!("{first}:/w/both"),
        );
        let restored = admit(annotations.clone(), &serde_json::from_str(&backup).unwrap()).unwrap();
        mounts(&restored["containers"][0])[1].clone()
    };
    assert_eq!(
        restored_with(&revision("v1")),
        format!("/w/both {}", revision("v1"))
    );
    assert_eq!(restored_with("0123456789ab"), expected[1]);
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
                Ok(_) => drop(admit(json!({ MODELS: "a" }), &spec)),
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

#[test]
fn a_held_pod_gets_the_revision_of_its_owners_creation_or_that_of_its_leader() {
    let held = |since, leader| {
        let admitted = admit_held(
            json!({ MODELS: "a" }),
            &plain_spec(),
            Some(&Hold { since, leader }),
        );
        admitted.unwrap()["containers"][0]["volumeMounts"][0]["subPath"].clone()
    };
    assert_eq!(held(99, Value::Null), revision("v1"));
    assert_eq!(held(100, Value::Null), revision("v2"));
    let leader = admit(json!({ MODELS: "a@1111111:/elsewhere" }), &plain_spec()).unwrap();
    assert_eq!(held(100, leader), revision("v1"));
    assert_eq!(held(100, plain_spec()), revision("v2"));
}

#[test]
fn a_stateful_set_holds_by_its_revision_and_an_unknown_owner_is_refused() {
    let owned_by = |api_version, kind| {
        json!({
        "labels": { "controller-revision-hash": "set-7" },
        "ownerReferences": [{
            "apiVersion": api_version,
            "kind": kind,
            "name": "set",
            "controller": true,
        }],
        })
    };
    let metadata = owned_by("apps/v1", "StatefulSet");
    let anchor = hold::anchor(&metadata).unwrap().unwrap();
    assert_eq!((anchor.kind, anchor.name), ("ControllerRevision", "set-7"));
    let refusal = hold::anchor(&owned_by("apps.kruise.io/v1", "StatefulSet")).unwrap_err();
    assert!(refusal.message.contains("name@revision"));
    assert_eq!(hold::anchor(&json!({})), Ok(None));
}

#[test]
fn a_pods_own_terms_are_never_put_at_risk_for_a_warm_node() {
    const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
    let preferences = |affinity: Value, prefer_warm: &str| {
        let mut spec = plain_spec();
        spec["affinity"] = affinity;
        let annotations = json!({ MODELS: "a", "modelcache.dev/prefer-warm": prefer_warm });
        items(&admit(annotations, &spec).unwrap()["affinity"]["nodeAffinity"][PREFERRED]).to_vec()
    };
    let required = |count| {
        let terms = json!({ "nodeSelectorTerms": vec![json!({}); count] });
        json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": terms } })
    };
    assert_eq!(preferences(required(1), "").len(), 1);
    assert_eq!(preferences(required(1), "false").len(), 0);
    assert_eq!(preferences(required(2), "").len(), 0);
    assert_eq!(preferences(required(2), "true").len(), 1);
    for kind in ["podAffinity", "podAntiAffinity"] {
        assert_eq!(
            preferences(json!({ kind: { PREFERRED: [{}] } }), "").len(),
            0
        );
    }
    let own = json!({ "weight": 100, "preference": {} });
    assert_eq!(
        preferences(json!({ "nodeAffinity": { PREFERRED: [own] } }), "")[1],
        own
    );
}

#[test]
fn the_added_containers_ask_for_what_the_largest_one_does_but_for_no_gpu() {
    let spec = json!({ "containers": [
{ "name": "side", "image": "b", "resources": { "requests": { "cpu": "500m", "memory": "1G" } } },
{ "name": "app", "image": "a", "resources": {
"requests": { "cpu": "2", "memory": "1Gi" },
"limits": { "memory": "2Gi", "nvidia.com/gpu": "1" },
} },
] });
    let annotations = json!({ MODELS: "a", CONTAINERS: "app", "modelcache.dev/prepull": "true" });
    let admitted = admit(annotations.clone(), &spec).unwrap();
    let [pull, wait] = items(&admitted["initContainers"]) else {
        panic!("{admitted}")
    };
    assert_eq!(
        (&pull["image"], &wait["name"]),
        (&json!("a"), &json!("modelcache-wait"))
    );
    let expected =
        json!({ "requests": { "cpu": "2", "memory": "1Gi" }, "limits": { "memory": "2Gi" } });
    assert_eq!([&pull["resources"], &wait["resources"]], [&expected; 2]);
    assert_eq!(admit(annotations, &admitted).unwrap(), admitted);
}

#[test]
fn a_claim_that_kserve_mounts_becomes_read_only_and_takes_no_model_inside_it() {
    let spec = json!({
    "volumes": [{ "name": "kserve", "persistentVolumeClaim": { "claimName": "a.alt1.g" } }],
    "containers": [{
        "name": "app",
        "volumeMounts": [{ "name": "kserve", "mountPath": "/mnt/models" }],
    }],
    });
    let admitted = admit(json!({ MODELS: "a:/mnt/models" }), &spec).unwrap();
    assert_eq!(
        admitted["volumes"][0]["persistentVolumeClaim"],
        json!({ "claimName": "a.g", "readOnly": true })
    );
    assert!(
        admit(json!({ MODELS: "a" }), &spec)
            .unwrap_err()
            .message
            .contains("mount-path")
    );
}

#[test]
fn a_pods_selector_or_its_claim_narrows_the_groups() {
    let narrowed = |pod: Value| {
        let candidate = |(name, key): (&str, &str)| {
            let group =
                json!({ "metadata": { "name": name }, "spec": { "nodeSelector": { key: name } } });
            Candidate {
                name: str::parse(name).unwrap(),
                object: serde_json::from_value(group).unwrap(),
            }
        };
        let mut candidates = [("h100", "gpu"), ("l4", "gpu"), ("spot", "pool")]
            .map(candidate)
            .into();
        group::narrow(&mut candidates, &serde_json::from_value(pod).unwrap());
        Vec::from_iter(candidates.iter().map(|group| group.name.as_str())).join(" ")
    };
    assert_eq!(narrowed(json!({})), "h100 l4 spot");
    assert_eq!(narrowed(json!({ "nodeSelector": { "gpu": "l4" } })), "l4");
    assert_eq!(narrowed(json!({ "nodeSelector": { "gpu": "t4" } })), "spot");
    assert_eq!(
        narrowed(json!({
            "volumes": [{ "name": "v", "persistentVolumeClaim": { "claimName": "m.l4" } }],
        })),
        "l4"
    );
}
