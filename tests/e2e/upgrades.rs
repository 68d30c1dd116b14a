//! From the latest release to this build and back, without Kubernetes.

use std::{fs, path::Path};

use crate::{crashes::pieces_kept, harness::*};

const TOKEN: &str = "hf_private";

/// The path of the `status.json` of the only model in the sandbox's state folder.
pub fn stored_status(sandbox: &Sandbox) -> String {
    let files = files_in(sandbox.path("state").as_ref());
    sandbox.path(&format!(
        "state/{}",
        files
            .iter()
            .find(|name| name.ends_with("status.json"))
            .unwrap()
    ))
}

/// A control plane, which alone has the token, and two daemons.
struct Fleet<'a> {
    sandbox: &'a Sandbox,
    servers: [Server<'a>; 3],
    /// Each model's name and revision, with a file of it.
    models: Vec<(String, Value, &'static str, Content)>,
}

impl Fleet<'_> {
    /// Caches a private repository and a signed URL. Both then change at the origin.
    fn add_models(&mut self) {
        let sandbox = self.sandbox;
        let size = 3 * MIB + self.models.len();
        let name = format!("hub-{size}");
        let signed = format!("signed-{size}");
        let repo = format!("o/{name}");
        let content = Content::noise(1 + size as u64, size);
        let weights = sandbox.model(&repo, size).weights;
        sandbox.origin.restrict(
            &repo,
            Access::Private {
                token: TOKEN.into(),
            },
        );
        let url = sandbox.origin.put(&format!("{signed}/w.bin"), &content) + "?signature=1";
        for (name, source, file, content) in [
            (name, &repo, "model.safetensors", weights),
            (signed.clone(), &url, "w.bin", content),
        ] {
            self.servers[0].assign(&name, source, "default");
            self.servers[0].wait(&name, 2).succeeds();
            let revision = self.servers[0].model(&name)["status"]["revision"].clone();
            self.models.push((name, revision, file, content));
        }
        let mut asked = sandbox
            .origin
            .requests()
            .into_iter()
            .filter(|it| it.path.contains(&signed));
        assert!(asked.all(|it| it.query.contains_key("signature")));
        sandbox.model(&repo, 99);
        sandbox
            .origin
            .put(&format!("{signed}/w.bin"), &Content::new("changed"));
    }

    fn replace(&mut self, index: usize, program: &str) {
        let requests = self.sandbox.origin.requests().len();
        self.servers[index].process.terminate().succeeds();
        self.servers[index].start_again_as(program);
        let [control_plane, daemons @ ..] = &self.servers;
        control_plane.await_connected(2);
        for (name, revision, file, content) in &self.models {
            control_plane.wait(name, 2).succeeds();
            assert_eq!(&control_plane.model(name)["status"]["revision"], revision);
            for folder in daemons
                .iter()
                .map(|daemon| daemon.hit(json!({ "name": name })))
            {
                assert!(
                    folder.ends_with(text(revision))
                        && content.is_in(&Path::new(&folder).join(file))
                );
            }
        }
        assert_eq!(self.sandbox.origin.requests().len(), requests);
        if index > 0 {
            assert_eq!(
                self.servers[index].metric("modelcache_received_bytes_total{source=\"peer\"}"),
                0
            );
        }
    }
}

/// The upgrade and the rollback together pass through every mix of old and new servers. Each mix
/// also gets new models.
#[test]
fn an_upgrade_and_a_rollback_of_a_fleet_fetch_nothing_and_change_no_revision() {
    let sandbox = Sandbox::new();
    let lender = Sandbox::new().with_variables(&sandbox, &[("HF_TOKEN", TOKEN)]);
    let control_plane = lender.server_of(RELEASED, &["controlplane", "--state-dir", "state"]);
    let start_daemon = |node: &str| {
        let args = [
            "daemon",
            "--control-plane",
            &control_plane.address,
            "--node",
            node,
            "--cache-dir",
            node,
        ];
        sandbox.server_of(RELEASED, &args)
    };
    let a = start_daemon("a");
    let b = start_daemon("b");
    let mut fleet = Fleet {
        sandbox: &sandbox,
        servers: [control_plane, a, b],
        models: Vec::new(),
    };
    fleet.add_models();
    for program in [BINARY, RELEASED] {
        for index in 0..3 {
            fleet.replace(index, program);
            fleet.add_models();
        }
    }
    let verified = sandbox
        .run(&["verify", "--control-plane", &fleet.servers[0].address])
        .succeeds()
        .stdout;
    assert_eq!(verified.matches("Whole").count(), 2 * fleet.models.len());
}

#[test]
fn each_release_finds_the_others_pulls_and_goes_on_with_its_downloads() {
    for [first, second] in [[RELEASED, BINARY], [BINARY, RELEASED]] {
        let sandbox = Sandbox::new();
        let whole = sandbox.model("o/whole", MIB);
        let cut = sandbox.model("o/cut", 9 * MIB);
        let pull = |program, repo| sandbox.spawn_program(program, &["pull", repo]);
        let folder = pull(first, "o/whole").finish().folder();
        let hold = sandbox.origin.hold("model.safetensors", 4 * MIB as u64);
        let mut pulling = pull(first, "o/cut");
        eventually("two pieces are on disk", || {
            pieces_kept(&sandbox.cache()) == 2
        });
        pulling.kill();
        drop(hold);

        let before = sandbox.origin.requests().len();
        assert_eq!(pull(second, "o/whole").finish().folder(), folder);
        whole.assert_in(folder);
        cut.assert_in(pull(second, "o/cut").finish().folder());
        let requests = sandbox.origin.requests();
        let ranges = requests[before..]
            .iter()
            .filter(|it| it.on_cdn && it.method == "GET");
        let ranges = ranges
            .filter(|it| it.path.ends_with("model.safetensors"))
            .map(|it| it.range.as_deref().unwrap_or("bytes=0-"));
        let starts = ranges.map(|range| {
            range
                .split(['=', '-'])
                .nth(1)
                .unwrap()
                .parse::<usize>()
                .unwrap()
        });
        assert_eq!(starts.min(), Some(4 * MIB));
    }
}

/// Unknown fields must be accepted, because a later release extends a rollout only by new fields.
#[test]
fn both_releases_keep_the_revision_of_a_rollout_that_has_unknown_fields() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);
    sandbox.model("o/m", 2 * MIB);
    let requests = sandbox.origin.requests().len();
    for program in [RELEASED, BINARY] {
        control_plane.process.terminate().succeeds();
        let mut status: Value =
            serde_json::from_slice(&fs::read(stored_status(&sandbox)).unwrap()).unwrap();
        status["rollout"]["later"] = json!({ "stage": "Soaking" });
        status["rollout"]["serving"]["later"] = json!("Signed");
        fs::write(stored_status(&sandbox), status.to_string()).unwrap();
        control_plane.start_again_as(program);
        control_plane.await_connected(1);
        control_plane.wait("m", 1).succeeds();
        model.assert_in(daemon.hit(json!({ "name": "m" })));
        assert_eq!(sandbox.origin.requests().len(), requests);
    }
}
