use std::process::ExitCode;

use modelcache_daemon::offline::{self, GcOptions};
use modelcache_manifest::{Error, Result, human};
use modelcache_proto::v1::CollectGarbageRequest;
use serde_json::json;

use super::{
    control_plane, exit,
    ls::print_copies,
    target::{Target, gather},
};
use crate::{
    args::{Gc, Output},
    console,
};

pub async fn run(
    Gc {
        dry_run,
        pulled,
        scope,
    }: Gc,
    output: Output,
) -> Result<ExitCode> {
    let nodes = match scope.target().await? {
        Target::Folder(store) => vec![offline::collect_garbage(
            &store,
            GcOptions {
                is_dry_run: dry_run,
                drops_pulled: pulled,
            },
        )?],
        Target::ControlPlane(_) if pulled => {
            return Err(Error::invalid(
                "--pulled is for a cache folder; give --cache-dir",
            ));
        }
        Target::ControlPlane(remote) => {
            let asked = CollectGarbageRequest {
                node: scope.node(),
                dry_run,
            };
            gather(
                &remote,
                control_plane(&remote).collect_garbage(asked),
                |it| (&it.node, &it.error),
            )
            .await?
        }
    };
    output.report(&json!({ "nodes": nodes }), || {
        if nodes.iter().any(|it| !it.removed.is_empty()) {
            print_copies(
                nodes
                    .iter()
                    .flat_map(|it| it.removed.iter().map(|model| (&it.node, model))),
            );
        }
        let freed = human(nodes.iter().map(|it| it.freed_bytes).sum());
        console::print(format!(
            "{} {freed}",
            if dry_run { "would free" } else { "freed" }
        ));
    });
    Ok(exit(nodes.iter().all(|it| it.error.is_empty())))
}
