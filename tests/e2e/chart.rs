//! What can be checked of the chart with Helm alone, without a cluster.

use crate::harness::*;

fn render(more: &[&str]) -> Ran {
    Sandbox::new()
        .spawn_program(
            "helm",
            &[
                &["template", "modelcache", CHART, "--namespace", "modelcache"],
                more,
            ]
            .concat(),
        )
        .finish()
}

#[test]
fn two_renderings_are_identical_and_a_group_has_only_what_was_given() {
    let values = [
        "--set-json",
        r#"nodeGroups={"a": {}, "b": {"nodeSelector": {}}}"#,
    ];
    let rendered = render(&values).succeeds().stdout;
    assert_eq!(render(&values).stdout, rendered);
    assert_eq!(rendered.matches("kind: CacheNodeGroup").count(), 2);
    assert!(!rendered.contains("managementState"));
    assert_says(
        &rendered,
        &["kind: PodDisruptionBudget", "nodeSelector: {}"],
    );
}

#[test]
fn a_typo_or_a_contradiction_fails_at_once() {
    for (value, cause) in [
        ("imge.tag=1", "imge"),
        ("daemon.resources.limit.cpu=1", "limit"),
        ("nodeGroups.a.storage.path=/x", "path"),
        (
            "nodeGroups.Not_A_Label.managementState=Managed",
            "Not_A_Label",
        ),
        ("nodeGroups.a.managementState=Paused", "Unmanaged"),
        (
            "nodeGroups.a.nodeSelector.x=y,nodeGroups.a.nodeAffinity.x=y",
            "both nodeSelector and nodeAffinity",
        ),
        ("daemon.podSecurityContext.fsgroup=1", "fsgroup"),
        ("nodeGroups.a=null", "write {}"),
        ("initNamespace.name=modelcache", "release's own namespace"),
    ] {
        render(&["--set", value]).fails(1, &[cause]);
    }
}

#[test]
fn the_openshift_values_name_no_user_or_group() {
    assert_says(&render(&[]).stdout, &["runAsUser: 65532"]);
    let rendered = render(&["--values", &format!("{CHART}/values-openshift.yaml")])
        .succeeds()
        .stdout;
    assert!(
        !rendered.contains("65532") && !rendered.contains(r#"fsGroup\":"#),
        "{rendered}"
    );
    assert_says(
        &rendered,
        &[
            r#"seLinuxOptions\":{\"level\":\"s0\"}"#,
            "kind: SecurityContextConstraints",
        ],
    );
}

#[test]
fn a_values_file_with_bare_keys_and_a_numeric_tag_renders_as_meant() {
    let sandbox = Sandbox::new();
    let values = "image:\n  tag: 20261225\nimagePullSecrets:\nnodeGroups:\nhub:\n\
        priorityClass: {create: false, name: mine}\n";
    let rendered = render(&["--values", &sandbox.write("values.yaml", values)])
        .succeeds()
        .stdout;
    assert_says(
        &rendered,
        &[
            "modelcache:20261225",
            r#"imagePullSecrets\":[]"#,
            r#"priorityClassName\":\"mine"#,
        ],
    );
}
