//! The regular topologies. Hosts are numbered first, rack by rack, and switches after them.

use std::path::PathBuf;

use serde::Deserialize;

use crate::sim::topology::{Link, Topology};
use crate::sim::{Result, ensure};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", rename_all_fields = "kebab-case", deny_unknown_fields)]
pub(super) enum Shape {
    Star {
        hosts: u16,
    },
    Dumbbell {
        hosts_per_side: u16,
    },
    LeafSpine {
        leaves: u16,
        spines: u16,
        hosts_per_leaf: u16,
    },
    FatTree {
        pods: u16,
        racks_per_pod: u16,
        spines_per_pod: u16,
        cores_per_spine: u16,
        hosts_per_rack: u16,
    },
    File(PathBuf),
}

/// Makes racks of hosts, and `upper` switches above them. Returns the first rack switch's id.
fn racks(count: u64, hosts_each: u16, upper: u64, link: Link) -> Result<(Topology, u32)> {
    let hosts = count * u64::from(hosts_each);
    ensure!(hosts >= 2, "a topology needs at least two hosts");
    let nodes = hosts + count + upper;
    let mut topology = Topology::new(nodes, hosts as u32..nodes as u32)?;
    for host in 0..hosts as u32 {
        topology.connect(host, hosts as u32 + host / u32::from(hosts_each), link)?;
    }
    Ok((topology, hosts as u32))
}

/// Links each of `lower` switches to each of `upper`. Both are a first id and a count.
fn mesh(topology: &mut Topology, lower: (u32, u32), upper: (u32, u32), link: Link) -> Result<()> {
    for a in lower.0..lower.0 + lower.1 {
        (upper.0..upper.0 + upper.1).try_for_each(|b| topology.connect(a, b, link))?;
    }
    Ok(())
}

impl Shape {
    pub(super) fn build(
        self,
        host: Link,
        fabric: Link,
        folder: &std::path::Path,
    ) -> Result<Topology> {
        match self {
            Self::File(path) => super::text::read(&folder.join(path), super::text::topology),
            Self::Star { hosts } => Ok(racks(1, hosts, 0, host)?.0),
            Self::Dumbbell { hosts_per_side } => {
                let (mut topology, left) = racks(2, hosts_per_side, 0, host)?;
                topology.connect(left, left + 1, fabric)?;
                Ok(topology)
            }
            Self::LeafSpine { leaves, spines, hosts_per_leaf } => {
                let (mut topology, leaf) =
                    racks(leaves.into(), hosts_per_leaf, spines.into(), host)?;
                let spine = leaf + u32::from(leaves);
                mesh(&mut topology, (leaf, leaves.into()), (spine, spines.into()), fabric)?;
                Ok(topology)
            }
            Self::FatTree {
                pods,
                racks_per_pod,
                spines_per_pod,
                cores_per_spine,
                hosts_per_rack,
            } => {
                let [pods, per_pod, spines, cores] =
                    [pods, racks_per_pod, spines_per_pod, cores_per_spine].map(u32::from);
                let upper = u64::from(spines) * u64::from(pods + cores);
                let (mut topology, rack) =
                    racks((pods * per_pod).into(), hosts_per_rack, upper, host)?;
                let core = rack + pods * (per_pod + spines);
                for pod in 0..pods {
                    let spine = rack + pods * per_pod + pod * spines;
                    mesh(&mut topology, (rack + pod * per_pod, per_pod), (spine, spines), fabric)?;
                    for plane in 0..spines {
                        mesh(
                            &mut topology,
                            (spine + plane, 1),
                            (core + plane * cores, cores),
                            fabric,
                        )?;
                    }
                }
                Ok(topology)
            }
        }
    }
}
