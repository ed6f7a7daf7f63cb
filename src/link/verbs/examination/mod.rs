//! Goes through what opening a link does, step by step, and says what to do where one fails.

mod finding;
mod limits;
mod ports;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

pub use self::finding::{Finding, RdmaPort, Severity};
use self::ports::Sysfs;
use super::dimensions::USUAL_CAP_BYTES;
use super::sys::{self, DeviceInfo};
use super::{Locality, Route, VerbsError, VerbsLink, VerbsOptions, memlock};
use crate::link::Link;

/// Must be called within a tokio runtime.
pub(crate) fn examine(options: &VerbsOptions, local_ip: IpAddr) -> Vec<Finding> {
    let (mut findings, routes) = inspect(sys::survey(), &sys::read_sysfs, options, local_ip);
    memlock::await_releases();
    let (limit, room) = (memlock::limit(), memlock::room_to_open());
    let trial = routes.map(|it| VerbsLink::open(&it[..1], options, 0));
    let outcome = trial.as_ref().map(|trial| trial.as_ref().map(drop));
    findings.extend(judge_memory(limit, options, outcome));
    if let Some(Ok(link)) = trial {
        findings.extend(limits::describe(
            link.dimensions(),
            link.link_limits().path.line_rate,
            options,
            (limit, room),
        ));
    }
    memlock::await_releases();
    findings
}

/// Also returns the route that a connection would take, and those that it could be striped over.
fn inspect(
    survey: Result<Vec<DeviceInfo>, VerbsError>,
    sysfs: Sysfs<'_>,
    options: &VerbsOptions,
    local_ip: IpAddr,
) -> (Vec<Finding>, Option<Vec<Route>>) {
    let loaded = Finding::new("library", "libibverbs.so.1 is loaded");
    let devices = match survey {
        Err(error @ VerbsError::NoLibrary(_)) => {
            let remedy = "install libibverbs1 and ibverbs-providers (Debian, Ubuntu), or libibverbs \
                          (Red Hat); in a container, they must be in its image";
            return (vec![Finding::new("library", error).problem(remedy)], None);
        }
        Ok(devices) if !devices.is_empty() => devices,
        other => {
            let error = other.err().unwrap_or(VerbsError::NoDevice);
            return (vec![loaded, missing_devices(&error, sysfs)], None);
        }
    };

    let route = Route::propose(&devices, options, Locality::here(local_ip));
    let mut findings = vec![loaded];
    for device in &devices {
        // A port that is down is no obstacle if connections take another.
        let is_meant = |port| {
            let is_named = options.allows_device(&device.name);
            is_named && options.port.zip(port).is_none_or(|(wanted, port)| wanted == port)
        };
        for (port, mut finding) in ports::describe(device, sysfs) {
            if route.is_ok() || !is_meant(port) {
                finding.severity = finding.severity.min(Severity::Warning);
            }
            findings.push(finding);
        }
    }
    let is_explained = findings.iter().any(|finding| finding.severity == Severity::Problem);
    findings.extend(match &route {
        Ok(routes) => Some(describe_routes(routes)),
        Err(_) if is_explained => None,
        Err(error) => {
            let key = match error {
                VerbsError::UnknownPort { .. } => "rdma.port",
                VerbsError::UnknownGid { .. } => "rdma.gid-index",
                VerbsError::InvalidMtu { .. } => "rdma.mtu",
                VerbsError::UnknownPartition { .. } => "rdma.partition-key",
                _ => "rdma.device",
            };
            let remedy = format!("set {key} to one of those above, or leave it out");
            Some(Finding::new("route", error).problem(remedy))
        }
    });
    (findings, route.ok())
}

fn describe_routes(routes: &[Route]) -> Finding {
    let Route { device, port, gid_index, address, .. } = routes[0].clone();
    let port = RdmaPort { device, number: port, gid_index: address.global.then_some(gid_index) };
    let first = format!("{}, at index {gid_index}", routes[0]);
    let others: Vec<_> = routes[1..].iter().map(Route::port_name).collect();
    let detail = match address.members {
        _ if !others.is_empty() => {
            format!("{first}; striped with {}, to peers that these reach", others.join(", "))
        }
        members if routes[0].wants_several_paths() => {
            format!("{first}; striped over a bond of {members}")
        }
        _ => first,
    };
    Finding { port: Some(port), ..Finding::new("route", detail) }
}

fn missing_devices(error: &VerbsError, sysfs: Sysfs<'_>) -> Finding {
    let in_kernel = sysfs("infiniband").unwrap_or_default().replace('\n', ", ");
    if in_kernel.is_empty() {
        return Finding::new("device", error).problem(
            "load the NIC's RDMA driver, such as mlx5_ib, or add Soft-RoCE with `rdma link add rxe0 \
             type rxe netdev eth0`; until then Weir uses shm and tcp",
        );
    }
    let finding = Finding::new("device", format!("{error}, though the kernel has {in_kernel}"));
    finding.problem(if sysfs("infiniband_verbs").is_some_and(|names| names.contains("uverbs")) {
        "install ibverbs-providers; in a container, pass it /dev/infiniband"
    } else {
        "run `modprobe ib_uverbs`"
    })
}

/// `trial` is the outcome of opening a link, if there was a route for one.
fn judge_memory(
    limit: u64,
    options: &VerbsOptions,
    trial: Option<Result<(), &VerbsError>>,
) -> Vec<Finding> {
    // A link leaves a quarter of the limit for the queues.
    let wanted = (options.pinned_bytes.unwrap_or(USUAL_CAP_BYTES) / 3).saturating_mul(4);
    let remedy = format!(
        "raise it to at least {} KiB with `ulimit -l`, /etc/security/limits.conf, systemd's \
         `LimitMEMLOCK=` or Docker's `--ulimit memlock=`",
        wanted.div_ceil(1024)
    );
    let memlock = |rest: &str| Finding::new("memlock", format!("{} KiB{rest}", limit >> 10));
    if let Some(Err(VerbsError::Memlock { need, .. })) = trial {
        let rest = format!(", but a link needs {} KiB to open", need.div_ceil(1024));
        return vec![memlock(&rest).problem(remedy)];
    }
    let memlock = match limit {
        u64::MAX => Finding::new("memlock", "unlimited"),
        _ if limit < wanted => memlock(", which is too little for the buffers").warning(remedy),
        _ => memlock(""),
    };
    let queues = trial.map(|trial| match trial {
        Ok(()) => Finding::new("queues", "memory was registered, and queue pairs were made"),
        Err(error) => Finding::new("queues", error).problem(
            "look for the driver's reason in `dmesg`, and for who has used up the device in `rdma \
             resource show`",
        ),
    });
    [memlock].into_iter().chain(queues).collect()
}
