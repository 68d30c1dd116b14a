use std::process::ExitCode;

use modelcache_daemon::offline;
use modelcache_manifest::{Reason, Result};

use super::{answer, exit, node_cache, target::folder};
use crate::{
    args::{Lookup, NODE_ADDRESS, Output},
    console,
};

/// Asks the daemon or the folder that was named. With neither, the usual daemon, and if none runs the usual folder.
pub async fn run(args: Lookup, output: Output) -> Result<ExitCode> {
    let question = args.subject.question()?;
    let of_folder = || offline::lookup(&folder(args.cache_dir.as_ref())?, &question);
    let found = if args.daemon.is_none() && args.cache_dir.is_some() {
        of_folder()?
    } else {
        let daemon = args
            .client
            .daemon(args.daemon.as_deref().unwrap_or(NODE_ADDRESS))?;
        match answer(&daemon, node_cache(&daemon).lookup(question.clone())).await {
            Err(error)
                if error.reason == Reason::ControlPlaneUnavailable && args.daemon.is_none() =>
            {
                of_folder()?
            }
            outcome => outcome?,
        }
    };
    output.report(&found, || match found.hit {
        true => console::print(&found.path),
        false => console::note(format!("miss ({}): {}", found.reason, found.message)),
    });
    Ok(exit(found.hit))
}
