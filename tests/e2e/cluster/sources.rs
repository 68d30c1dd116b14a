//! Buckets, identities and company networks, from a cluster.

use super::lab::*;
use crate::harness::*;

pub fn site(lab: &Lab) -> Site<'_> {
    Site {
        sandbox: &lab.sandbox,
        host: "10.77.0.2".into(),
        entry: vec![SCRIPT, "on", "origin"],
    }
}

#[test]
fn a_kserve_secret_works_as_it_is_once_its_key_is_mended() {
    let lab = turn();
    let (minio, authority) = site(&lab).minio_with_tls(&[]);
    let content = Content::noise(90, MIB);
    minio.upload(&[("m/w.bin", &content)]);
    lab.sh(&format!(
        "kubectl create configmap corp --from-file cabundle.crt={authority}"
    ));
    let write_secret = |password: &str, bundle: Option<&str>| {
        let annotations = json!({
            "serving.kserve.io/s3-endpoint": minio.url.replace("https://", ""),
            "serving.kserve.io/s3-usehttps": "1",
            "serving.kserve.io/s3-region": "us-east-1",
            "serving.kserve.io/s3-useanoncredential": "false",
            "serving.kserve.io/s3-cabundle-configmap": bundle,
        });
        let data =
            json!({ "AWS_ACCESS_KEY_ID": MINIO_KEYS[0].1, "AWS_SECRET_ACCESS_KEY": password });
        let annotations: serde_json::Map<_, _> = annotations
            .as_object()
            .unwrap()
            .clone()
            .into_iter()
            .filter(|(_, it)| !it.is_null())
            .collect();
        lab.try_apply(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": { "name": "s3", "annotations": annotations },
            "stringData": data,
        }))
        .succeeds();
    };
    write_secret("hunter2-hunter2", None);
    lab.try_resource(
        "CachedModel",
        "s3",
        json!({ "source": "s3://models/m", "nodeGroups": ["h100"], "secretRef": { "name": "s3" } }),
    )
    .succeeds();
    assert_says(
        &lab.await_condition("cmodel s3", "Stalled=True/UntrustedCertificate"),
        &["10.77.0.2", "Example Corp Root"],
    );
    write_secret("hunter2-hunter2", Some("corp"));
    assert_says(
        &lab.await_condition("cmodel s3", "Stalled=True/AccessDenied"),
        &["Secret default/s3", "SignatureDoesNotMatch"],
    );
    write_secret(MINIO_KEYS[1].1, Some("corp"));
    lab.await_condition("cmodel s3", "Ready=True/Cached");
    assert!(content.is_in(&current("node1", "h100", "s3").join("w.bin")));
    let shown = lab.sh("kubectl get cmodel,cnode,events -o yaml; \
        kubectl -n modelcache logs -l app.kubernetes.io/name=modelcache --tail 999");
    assert!(!shown.contains("hunter2") && !shown.contains(MINIO_KEYS[1].1));

    let converted = lab.sh(&format!(
        "modelcache convert {} | kubectl apply --dry-run=server --validate=strict -f -",
        crate::convert::SAMPLE
    ));
    assert_eq!(converted.matches(" created").count(), 3, "{converted}");
}

#[test]
fn an_archive_is_unpacked_and_what_it_lacks_is_a_condition_and_an_event() {
    let lab = turn();
    let index = br#"{"weight_map": {"a": "a.safetensors"}}"#;
    let archive = registry::tar(&[(
        tar::EntryType::Regular,
        "model.safetensors.index.json",
        index,
    )]);
    let url = lab
        .sandbox
        .origin
        .put("model.tgz", &Content::new(registry::gzip(&archive)));
    lab.try_resource(
        "CachedModel",
        "packed",
        json!({ "source": url, "nodeGroups": ["h100"], "unpack": true }),
    )
    .succeeds();
    assert_says(
        &lab.await_condition("cmodel packed", "Warning=True/MissingFiles"),
        &["a.safetensors"],
    );
    lab.await_condition("cmodel packed", "Ready=True/Cached");
    assert_eq!(
        files_in(&current("node1", "h100", "packed")),
        ["model.safetensors.index.json"]
    );
    assert_eq!(
        lab.get("cmodel packed")["status"]["checksums"],
        json!({ "none": 1 })
    );
    assert_says(&lab.sh("kubectl get cmodel packed"), &["MissingFiles"]);
    eventually("it is an event", || {
        lab.sh("kubectl events --for cmodel/packed --types Warning")
            .contains("MissingFiles")
    });
}

#[test]
fn a_team_lends_its_own_identity_which_a_real_token_service_checks() {
    let lab = turn();
    let keys = lab.sandbox.origin.put(
        "jwks",
        &Content::new(lab.sh("kubectl get --raw /openid/v1/jwks")),
    );
    let discovery =
        json!({ "issuer": "https://kubernetes.default.svc.cluster.local", "jwks_uri": keys });
    let discovery = lab
        .sandbox
        .origin
        .put("openid-configuration", &Content::new(discovery.to_string()));
    let minio = site(&lab).minio(&[
        ("MINIO_IDENTITY_OPENID_CONFIG_URL", &discovery),
        ("MINIO_IDENTITY_OPENID_CLIENT_ID", "sts.amazonaws.com"),
        ("MINIO_IDENTITY_OPENID_ROLE_POLICY", "readwrite"),
    ]);
    let content = Content::noise(91, MIB);
    minio.upload(&[("m/w.bin", &content)]);
    let log = || minio.process.stdout() + &minio.process.stderr();
    let role = eventually_some("it names the role", || {
        log()
            .split_whitespace()
            .find(|word| word.starts_with("arn:minio"))
            .map(String::from)
    });

    lab.namespace("team-a");
    lab.sh(&format!(
        "kubectl -n team-a create serviceaccount reader
         kubectl -n team-a annotate serviceaccount reader eks.amazonaws.com/role-arn={role}
         kubectl -n team-a create secret generic endpoints --from-literal AWS_ENDPOINT_URL={0} \
             --from-literal AWS_ENDPOINT_URL_STS={0}",
        minio.url
    ));
    lab.cache_in(
        "team-a",
        "own",
        json!({
            "source": "s3://models/m",
            "nodeGroups": ["h100"],
            "serviceAccountName": "reader",
            "secretRef": { "name": "endpoints" },
        }),
    );
    assert_says(
        &lab.await_condition("cmodel own -n team-a", "Stalled=True/IdentityUnusable"),
        &["team-a/reader", "a Role"],
    );
    lab.sh(&documented("lend"));
    lab.await_condition("cmodel own -n team-a", "Ready=True/Cached");
    assert!(content.is_in(&on_disk(
        "node1",
        "/srv/h100/models/team-a/own/current/w.bin"
    )));
}

#[test]
fn the_charts_proxy_ca_and_list_apply_to_origins_and_to_nothing_inside() {
    let lab = turn();
    let (minio, authority) = site(&lab).minio_with_tls(&[]);
    let proxy = site(&lab).proxy();
    let content = Content::noise(92, 5 * MIB);
    minio.upload(&[("m/w.bin", &content)]);
    let model = |name: &str, source: &str| {
        lab.try_resource(
            "CachedModel",
            name,
            json!({ "source": source, "nodeGroups": ["h100"] }),
        )
        .succeeds()
    };
    model("direct", "http://127.0.0.1:7071/healthz");
    lab.await_condition("cmodel direct", "Stalled=True/OriginForbidden");
    lab.sandbox.origin.inject(
        Fault::Status(
            302,
            vec![("Location", "http://localhost:7070/healthz".into())],
        )
        .on("detour"),
    );
    model(
        "redirected",
        &lab.sandbox.origin.put("detour", &Content::new("x")),
    );
    assert_says(
        &lab.await_condition("cmodel redirected", "Stalled=True/OriginForbidden"),
        &["on node1", "loopback"],
    );

    lab.label("node2", "h100");
    lab.helm_install(&format!(
        "--set proxy.https={0},proxy.http={0} --set-file extraCAs.pem={authority} \
         --set 'origins.allowed={{{1}}}' \
         --set origins.identityDefaults.azureTenantId=corp,\
         origins.identityDefaults.azureAuthorityHost=https://login.test",
        proxy.url, minio.url
    ));
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("the daemons have it", || {
            ["node1", "node2"]
                .iter()
                .all(|it| lab.daemon_pod(it).to_string().contains("HTTPS_PROXY"))
        });
        lab.await_condition("cng h100", "Ready=True/Running");
        let literals: String = minio.access()[..3]
            .iter()
            .map(|(name, value)| format!(" --from-literal {name}={value}"))
            .collect();
        lab.sh(&format!("kubectl create secret generic keys {literals}"));
        lab.try_resource(
            "CachedModel",
            "behind",
            json!({
                "source": "s3://models/m",
                "nodeGroups": ["h100"],
                "secretRef": { "name": "keys" },
            }),
        )
        .succeeds();
        lab.await_nodes("cmodel behind", 2, 2);
        assert!(lab.get("cmodel behind")["status"]["peerBytes"].as_u64() >= Some(content.size()));
        let log = proxy.process.stdout();
        let calls: Vec<_> = log
            .lines()
            .filter(|line| line.contains("): CONNECT "))
            .collect();
        assert!(
            calls.len() > 1
                && calls
                    .iter()
                    .all(|line| line.contains(&minio.url.replace("https://", ""))),
            "{log}"
        );
        model("unlisted", "hf://lab/unlisted");
        assert_says(
            &lab.await_condition("cmodel unlisted", "Stalled=True/OriginForbidden"),
            &["origins.allowed"],
        );

        // The token exchange is tried only if an Azure tenant is set. The list of allowed origins
        // then stops it.
        lab.namespace("on-azure");
        lab.sh(&format!(
            "kubectl -n on-azure create serviceaccount reader
             kubectl -n on-azure annotate serviceaccount reader \
                 azure.workload.identity/client-id=client
             kubectl -n on-azure create secret generic blobs \
                 --from-literal AZURE_STORAGE_ACCOUNT=a --from-literal AZURE_STORAGE_ENDPOINT={}",
            minio.url
        ));
        lab.sh(&documented("lend").replace("team-a", "on-azure"));
        let spec = json!({
            "source": "az://c/m",
            "nodeGroups": ["h100"],
            "serviceAccountName": "reader",
            "secretRef": { "name": "blobs" },
        });
        lab.cache_in("on-azure", "entra", spec);
        assert_says(
            &lab.await_condition("cmodel entra -n on-azure", "Stalled=True/OriginForbidden"),
            &["login.test"],
        );
    }));
    lab.sh("kubectl label node node2 modelcache.dev/group-");
    lab.helm_install("");
    eventually("the daemon is as it was", || {
        !lab.daemon_pod("node1").to_string().contains("HTTPS_PROXY")
    });
    lab.await_condition("cng h100", "Ready=True/Running");
    outcome.unwrap();
}
