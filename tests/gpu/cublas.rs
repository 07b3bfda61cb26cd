//! Real cuBLAS in workspaces from the allocator.

#![allow(unsafe_code)]

use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys};
use cudarc::driver::sys::CUgraphNodeType;
use cuvmm::{Allocator, Backend, Blas, Buffer, Graph, StreamAllocator};

use crate::card::*;
use crate::graphs::{launch, node_types};

on_both_backends!(
    a_hundred_captures_of_a_product_take_no_more_memory_than_one,
    a_hundred_live_graphs_share_one_workspace,
    a_workspace_follows_the_stream_and_outlives_its_graphs,
);

const M: usize = 1024;
const K: usize = 512;
const N: usize = 64;

/// Small whole numbers, whose products and sums are exact in any order.
struct Product {
    left: Buffer<f32>,
    right: Buffer<f32>,
    expected: Vec<f32>,
}

impl Product {
    fn new(memory: &StreamAllocator) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let [left, right] =
            [M * K, K * N].map(|len| Vec::from_iter((0..len).map(|_| f32::from(random.i8(-8..8)))));
        let entry = |at: usize| (0..K).map(|k| left[at % M + k * M] * right[k + at / M * K]).sum();
        let expected = (0..M * N).map(entry).collect();
        let [left, right] = [left, right].map(|host| memory.clone_htod(&host).unwrap());
        Self { left, right, expected }
    }

    fn queue(&self, blas: &CudaBlas, memory: &StreamAllocator) -> Fallible<Buffer<f32>> {
        let (plain, [m, k, n]) = (sys::cublasOperation_t::CUBLAS_OP_N, [M, K, N].map(|it| it as _));
        let (transa, transb, alpha, beta) = (plain, plain, 1.0, 0.0);
        let shape = GemmConfig { transa, transb, m, n, k, alpha, lda: m, ldb: k, beta, ldc: m };
        let mut output = memory.alloc_zeros(M * N)?;
        // SAFETY: the shape is that of the three buffers.
        unsafe { blas.gemm(shape, &self.left, &self.right, &mut output) }?;
        Ok(output)
    }

    fn assert_in(&self, output: &Buffer<f32>, memory: &StreamAllocator) {
        assert!(memory.cuda_stream().clone_dtoh(output).unwrap() == self.expected);
    }

    fn capture_and_replay(
        &self,
        blas: &CudaBlas,
        memory: &StreamAllocator,
        sibling: Option<&Graph>,
    ) -> Graph {
        let work = || self.queue(blas, memory);
        let captured =
            sibling.map_or_else(|| memory.capture(work), |it| it.capture_in_same_pool(work));
        let (graph, output) = captured.unwrap();
        launch(&graph);
        self.assert_in(&output, memory);
        graph
    }
}

fn allocation_nodes(graph: &Graph) -> usize {
    let is_allocation = |kind: &_| *kind == CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC;
    node_types(graph).into_iter().filter(is_allocation).count()
}

/// What grew after the first capture, in bytes.
struct Growth {
    device: usize,
    allocator: usize,
}

/// Checks each product. The driver keeps memory for graphs, so compare figures between processes.
fn hundred_captures(backend: Backend, has_cache: bool, keeps_graphs: bool) -> Growth {
    let card = Card::take();
    let queue = card.queue();
    let memory = allocator(backend).on(&queue).unwrap();
    let (product, handle) = (Product::new(&memory), CudaBlas::new(queue).unwrap());
    let before = card.free_bytes();
    let blas: &CudaBlas = if has_cache { &Blas::new(handle, &memory).unwrap() } else { &handle };

    let (mut kept, mut free, mut held, mut nodes) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for _ in 0..100 {
        let graph = product.capture_and_replay(blas, &memory, kept.first());
        nodes = nodes.max(allocation_nodes(&graph));
        kept.extend(keeps_graphs.then_some(graph));
        free.push(card.free_bytes());
        held.push(memory.allocator().stats().reserved_bytes.all.peak);
    }
    let [device, allocator] = [free[0] - free.iter().min().unwrap(), held[99] - held[0]];
    let [first, rest, ours] = [before - free[0], device, allocator].map(|bytes| bytes / MIB);
    println!(
        "free memory fell by {first} MiB up to the first replay, and by {rest} MiB in the other \
         99, {ours} of them the allocator's; {nodes} allocation nodes in a graph"
    );
    assert!(nodes == 0 || !has_cache);
    Growth { device, allocator }
}

fn a_hundred_captures_of_a_product_take_no_more_memory_than_one(backend: Backend) {
    assert!(hundred_captures(backend, true, false).device <= 2 * MIB);
}

fn a_hundred_live_graphs_share_one_workspace(backend: Backend) {
    assert_eq!(hundred_captures(backend, true, true).allocator, 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_hundred_captures_without_the_cache() {
    assert_eq!(hundred_captures(Backend::Vmm, false, false).allocator, 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_hundred_live_graphs_without_the_cache() {
    assert_eq!(hundred_captures(Backend::Vmm, false, true).allocator, 0);
}

fn a_workspace_follows_the_stream_and_outlives_its_graphs(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let [first, second] = [0; 2].map(|_| allocator.on(&card.queue()).unwrap());
    let product = Product::new(&first);
    let mut blas = Blas::new(CudaBlas::new(card.queue()).unwrap(), &first).unwrap();
    let bytes = allocator.stats().workspace_bytes.current;
    for memory in [&second, &first, &second] {
        blas.set_stream(memory).unwrap();
        product.assert_in(&product.queue(&blas, memory).unwrap(), memory);
        assert_eq!(allocation_nodes(&product.capture_and_replay(&blas, memory, None)), 0);
    }
    assert!(bytes >= 4 * MIB && allocator.stats().workspace_bytes.peak == 2 * bytes);

    let its_stream = Some(second.cuda_stream().cu_stream() as u64);
    let mut blocks = allocator.snapshot().segments.into_iter().flat_map(|segment| segment.blocks);
    let workspace =
        blocks.find(|it| (it.stream, it.requested_size) == (its_stream, bytes)).unwrap();
    let (graph, output) = second.capture(|| product.queue(&blas, &second)).unwrap();
    assert_eq!(blas.release_workspaces().unwrap(), 2 * bytes);
    allocator.trim().unwrap();
    let lane = card.lane_on(&allocator, second.cuda_stream().clone());
    let sentinel = lane.fill(bytes).unwrap();
    assert_ne!(sentinel.block.address(), workspace.address);
    launch(&graph);
    product.assert_in(&output, &second);
    lane.check_and_free(sentinel);

    drop((graph, output, product));
    allocator.trim().unwrap();
    assert_eq!((card.wrong_words(), allocator.stats().reserved_bytes.all.current), (0, 0));
}

#[test]
#[ignore = "needs a GPU"]
fn a_raw_handle_can_get_its_workspace_inside_a_capture() {
    let card = Card::take();
    let queue = card.queue();
    let memory = Allocator::new(0).unwrap().on(&queue).unwrap();
    let (product, blas) = (Product::new(&memory), CudaBlas::new(queue).unwrap());
    let work = || -> Fallible<_> {
        let handle = *blas.handle();
        let workspace = memory.allocator().cublas_workspace(handle, memory.stream())?;
        // SAFETY: the handle is live, and the workspace is never released.
        unsafe { sys::cublasSetWorkspace_v2(handle, workspace.address as _, workspace.bytes) }
            .result()?;
        Ok((workspace, product.queue(&blas, &memory)?))
    };
    let [first, second] = [0; 2].map(|_| {
        let (graph, (workspace, output)) = memory.capture(work).unwrap();
        launch(&graph);
        product.assert_in(&output, &memory);
        assert_eq!(allocation_nodes(&graph), 0);
        workspace
    });
    assert_eq!(first, second);
}
