//! cuBLAS workspaces. A product is a kernel that writes all over its workspace.

use std::env;
use std::process::Command;

use cuvmm::sim::{SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, Workspace};

use crate::rig::*;

const VARIABLE: &str = "CUBLAS_WORKSPACE_CONFIG";

fn multiply(rig: &Rig, handle: *mut u8, lane: &Lane) -> Workspace {
    let workspace = rig.cublas_workspace(handle, &lane.stream).unwrap();
    lane.queue.write(workspace.address, workspace.bytes, 0);
    workspace
}

#[test]
fn there_is_one_for_each_handle_and_stream() {
    let rig = Rig::on(Backend::Vmm);
    let (a, b, second) = (rig.lane(), rig.lane(), HANDLE.wrapping_add(1));
    let all =
        || [(HANDLE, &a), (HANDLE, &b), (second, &a)].map(|(it, lane)| multiply(&rig, it, lane));
    let first = all();
    let bytes = first[0].bytes;
    assert_eq!(rig.without_driver_calls(all), first);
    assert_eq!(
        (rig.stats().workspace_bytes.current, rig.stats().requested_bytes.all.current),
        (3 * bytes, 3 * bytes)
    );

    assert_eq!([0; 2].map(|_| rig.release_cublas_workspaces(HANDLE)), [2 * bytes, 0]);
    assert_eq!(
        (multiply(&rig, second, &a), rig.stats().workspace_bytes.current),
        (first[2], bytes)
    );
}

#[test]
fn a_hundred_captures_of_a_product_take_no_more_memory_than_one() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        let graphs = [0; 100].map(|_| rig.graph_of(&lane, || multiply(&rig, HANDLE, &lane)));
        for (graph, workspace) in &graphs {
            launch(graph);
            assert_eq!(*workspace, graphs[0].1);
        }
        assert_eq!(rig.stats().workspace_bytes.peak, graphs[0].1.bytes);
        assert!(rig.peak() <= graphs[0].1.bytes.max(16 * MIB));
    }
}

#[test]
fn it_outlives_every_graph_that_captured_it() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, fork) = (rig.lane(), rig.lane());
        let workspaces = [&lane, &fork].map(|lane| (lane, multiply(&rig, HANDLE, lane)));
        fork.queue.finish();
        // cuBLAS uses the workspace that it has, without a word to the allocator.
        let work = || {
            fork.queue.wait_for(&lane.queue);
            workspaces.iter().for_each(|(lane, it)| lane.queue.write(it.address, it.bytes, 0));
            lane.queue.wait_for(&fork.queue);
        };
        let graphs = [0; 2].map(|_| rig.graph_of(&lane, work).0);
        rig.release_cublas_workspaces(HANDLE);
        for graph in graphs {
            rig.trim().unwrap();
            let sentinel = rig.take(workspaces[0].1.bytes, &lane);
            launch(&graph);
            rig.give(sentinel, &lane);
        }
        rig.trim().unwrap();
        assert_eq!(rig.held(), 0);
    }
}

#[test]
fn it_outlives_a_graph_that_another_threads_default_stream_joined() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let help = || {
        let fork = rig.thread_lane();
        fork.queue.wait_for(&lane.queue);
        let workspace = multiply(&rig, HANDLE, &fork);
        lane.queue.wait_for(&fork.queue);
        workspace
    };
    let (graph, workspace) = rig.graph_of(&lane, || elsewhere(help));
    rig.release_cublas_workspaces(HANDLE);
    rig.trim().unwrap();
    assert!(rig.held() >= workspace.bytes);
    launch(&graph);
}

#[test]
fn two_allocators_do_not_keep_each_others_dead_streams() {
    let rig = Rig::on(Backend::Vmm);
    let second = Allocator::builder().simulated(&rig.sim).build().unwrap();
    let both = [&*rig, &second];
    for queue in [SimDriver::stream, SimDriver::per_thread_stream] {
        elsewhere(|| {
            let queue = queue(&rig.sim, 0).unwrap();
            for allocator in both {
                allocator.cublas_workspace(HANDLE, &allocator.stream(&queue).unwrap()).unwrap();
            }
        });
    }
    assert!(both.iter().all(|allocator| allocator.trim().unwrap() > 0));
    assert_eq!((rig.held(), rig.sim.ledger().streams), (0, 0));
}

#[test]
fn it_goes_with_its_stream_once_that_has_finished() {
    let rig = Rig::on(Backend::Vmm);
    let address = multiply(&rig, HANDLE, &rig.lane()).address;
    for _ in 0..50 {
        assert_ne!(multiply(&rig, HANDLE, &rig.lane()).address, address);
        assert_eq!(rig.stats().workspace_bytes.current, 0);
    }
    rig.trim().unwrap();
    assert_eq!((rig.held(), rig.sim.ledger().streams), (0, 0));
}

/// The environment is the process's, so the next test runs this in processes of their own.
#[test]
#[ignore = "run by the next test"]
fn print_sizes() {
    for major in [8, 9, 12] {
        let rig = Rig::new(SimConfig::default().compute_major(major), Allocator::builder());
        let size = || rig.cublas_workspace(HANDLE, &rig.default_stream()).map(|it| it.bytes / KIB);
        let [first, again] =
            [0; 2].map(|_| size().map_or_else(|it| it.to_string(), |it| it.to_string()));
        assert_eq!(first, again);
        print!("<{first}>");
    }
}

#[test]
fn the_size_is_the_environments_or_else_the_devices() {
    let defaults = "<4096><32768><32768>";
    for (setting, expected, warnings) in [
        (None, defaults, 0),
        (Some(""), defaults, 0),
        (Some(":4096:2:16:8"), "<8320><8320><8320>", 0),
        (Some(":0:0"), "<0><0><0>", 0),
        (Some("4096:8"), defaults, 3),
        (Some(":99999999999:99999999999"), "<the setting `CUBLAS_WORKSPACE_CONFIG` is", 0),
        (Some(":4194304:100"), "<out of memory on device 0: asked for 400.00 GiB", 0),
    ] {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", "--exact", "workspaces::print_sizes"])
            .env_remove(VARIABLE)
            .envs(setting.map(|text| (VARIABLE, text)))
            .output()
            .unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(output.status.success() && out.contains(expected), "{setting:?}: {out}");
        assert_eq!(err.matches("warning: CUBLAS_WORKSPACE_CONFIG is").count(), warnings, "{err}");
    }
}
