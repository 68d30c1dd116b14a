//! What a caller can get from the upload call by speaking it dishonestly.

use modelcache_proto::fleet::{
    GrantRequest, UploadGrant, UploadHeader, UploadRequest,
    upload_grants_client::UploadGrantsClient, upload_request::Step, upload_response::Step as Asked,
    uploads_client::UploadsClient,
};
use tonic::transport::Channel;

use crate::harness::*;

async fn connect(server: &Server<'_>) -> Channel {
    Channel::from_shared(format!("http://{}", server.address))
        .unwrap()
        .connect()
        .await
        .unwrap()
}

async fn grant(control_plane: &Server<'_>, namespace: &str) -> UploadGrant {
    let spec = json!({ "source": "push://m", "nodeGroups": ["default"] });
    control_plane.call(
        "ControlPlane/AssignModel",
        json!({ "namespace": namespace, "name": "m", "spec": spec }),
    );

    let request = GrantRequest {
        namespace: namespace.into(),
        name: "m".into(),
        ..Default::default()
    };
    let granted = UploadGrantsClient::new(connect(control_plane).await)
        .grant(request)
        .await;
    granted.unwrap().into_inner().grant.unwrap()
}

/// Offers one file with the digest of `content`, and sends zeros. Returns what the daemon has asked
/// for, and how the call has ended.
async fn offer_without_the_bytes(
    daemon: &Server<'_>,
    grant: UploadGrant,
    content: &Content,
) -> (Vec<u64>, String) {
    let file = json!({ "path": "w", "size": content.size(), "sha256": content.sha256() });
    let offer = json!({ "seal": { "files": [file] } }).to_string();
    let header = UploadHeader {
        grant: Some(grant),
        offer_bytes: offer.len() as u64,
    };
    let (requests, outgoing) = tokio::sync::mpsc::unbounded_channel();
    let send = |step| drop(requests.send(UploadRequest { step: Some(step) }));
    send(Step::Header(header));
    send(Step::Data(offer.into()));

    let outgoing = tokio_stream::wrappers::UnboundedReceiverStream::new(outgoing);
    let mut asked = Vec::new();
    let call = async {
        let mut responses = UploadsClient::new(connect(daemon).await)
            .upload(outgoing)
            .await?
            .into_inner();
        while let Some(response) = responses.message().await? {
            match response.step {
                Some(Asked::Send(range)) => {
                    asked.extend([range.start, range.end]);
                    send(Step::Data(
                        vec![0; (range.end - range.start) as usize].into(),
                    ));
                }
                Some(Asked::Confirm(_)) => send(Step::Confirm(true)),
                _ => {}
            }
        }
        Ok::<_, tonic::Status>(())
    };

    let outcome = call
        .await
        .map_or_else(|status| status.message().into(), |()| "published".into());
    (asked, outcome)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_digest_gives_another_namespace_nothing_and_tells_it_nothing() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    let pushed = sandbox.folder_with_model("m", MIB).weights;
    control_plane.push("m", &["-n", "owner"]);
    let downloaded = sandbox.model("o/hub", MIB + 1).weights;
    control_plane.cache("hub", 1);

    let mut outcomes = Vec::new();
    for content in [&pushed, &downloaded, &Content::noise(7, MIB)] {
        let (asked, outcome) =
            offer_without_the_bytes(&daemon, grant(&control_plane, "other").await, content).await;
        assert_eq!(asked, [0, content.size()]);
        outcomes.push(outcome);
    }
    assert_says(&outcomes[0], &["does not have the SHA-256"]);
    assert!(
        outcomes.iter().all(|outcome| *outcome == outcomes[0]),
        "{outcomes:?}"
    );
    assert_eq!(
        daemon.miss(json!({ "namespace": "other", "name": "m" })),
        "AwaitingUpload"
    );

    let own = offer_without_the_bytes(&daemon, grant(&control_plane, "owner").await, &pushed).await;
    assert_eq!(own, (Vec::new(), "published".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grant_opens_once_and_only_for_its_model() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    let zeros = Content::new([0; 9]);
    let own = grant(&control_plane, "own").await;
    grant(&control_plane, "other").await;

    let forged = [
        UploadGrant {
            namespace: "other".into(),
            ..own.clone()
        },
        UploadGrant {
            namespace: "absent".into(),
            ..own.clone()
        },
        UploadGrant {
            secret: String::new(),
            ..own.clone()
        },
    ];
    let refusal = "the grant for this upload is unknown, used or out of date; upload again";
    for grant in forged {
        assert_eq!(
            offer_without_the_bytes(&daemon, grant, &zeros).await.1,
            refusal
        );
    }
    assert_eq!(
        offer_without_the_bytes(&daemon, own.clone(), &zeros)
            .await
            .1,
        "published"
    );
    assert_eq!(
        offer_without_the_bytes(&daemon, own, &zeros).await.1,
        refusal
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_voids_the_grants_before_it() {
    let connected = Sandbox::new();
    let server = connected.server(&["serve"]);
    connected.folder_with_model("m", MIB);
    server.await_revision(&server.push("m", &[]));
    let export = connected.path("m.tar");
    connected.run(&["export", "m", "--to", &export]).succeeds();

    let site = Sandbox::new();
    let server = site.server(&["serve"]);
    server.await_connected(1);
    let earlier = grant(&server, "default").await;
    server.command(&["import", &export]).succeeds();

    let (_, outcome) = offer_without_the_bytes(&server, earlier, &Content::new([0; 9])).await;
    assert_says(&outcome, &["out of date"]);
}
