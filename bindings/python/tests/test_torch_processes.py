"""CUDA tensors between processes."""

import os
import signal
import socket
import time

import pytest

import cuvmm
from driver import MIB, stat
from pytorch import copied, empty, on_any_driver, torch, values
from receiver import receiver

NOBODY = 65534


def wait_until_all_is_back():
    deadline = time.monotonic() + 20
    while torch.cuda.empty_cache() or stat("reserved_bytes") > 0:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_any_driver
def test_both_sides_use_the_same_memory_until_the_receiver_lets_go():
    with receiver() as ask:
        tensor = copied(40 * MIB + 1, 1)
        assert ask("hold", tensor[5:]) == [{1}]
        ask("write", 2)
        assert (values(tensor[:5]), values(tensor[5:])) == ({1}, {2})
        del tensor
        torch.cuda.empty_cache()
        others = [copied(20 * MIB, 9) for _ in range(6)][::2], copied(100 * MIB, 9)
        assert ask("look") == [{2}]
        del others
        ask("drop")
        torch.cuda.empty_cache()
        assert stat("reserved_bytes") == 0


@on_any_driver
@pytest.mark.parametrize("end", ["die", "exit"])
def test_the_memory_comes_back_when_the_receiver_has_gone(end):
    with receiver() as ask:
        for value in range(3):
            assert ask("hold", copied(30 * MIB, value))[-1] == {value}
        torch.cuda.empty_cache()
        assert stat("allocated_bytes") == 90 * MIB
        ask(end)
        wait_until_all_is_back()


@on_any_driver
def test_a_shortage_takes_back_what_has_been_let_go_and_a_tensor_outlasts_its_sender():
    cuvmm.set_limit(100 * MIB)
    with receiver() as ask:
        ask("hold", copied(80 * MIB, 1))
        ask("drop")
        empty(80 * MIB)
        assert torch.cuda.memory_stats()["num_ooms"] == 0
        theirs = ask("make", (MIB, 6))
        ask("die")
    assert values(theirs) == {6}


@on_any_driver
def test_the_child_of_a_fork_does_not_hide_its_parents_death():
    with receiver() as ask:
        ask("hold", copied(MIB, 1))
        theirs, child = ask("make", (MIB, 6)), ask("fork")
        try:
            ask("die")
            wait_until_all_is_back()
            began = time.monotonic()
            del theirs
            assert time.monotonic() < began + 30, "it waited for an answer"
        finally:
            os.kill(child, signal.SIGKILL)


@on_any_driver
def test_many_tensors_and_many_chunks_need_few_descriptors(stand_in):
    cuvmm.configure("chunk_size:2MiB")
    tensors, large = [copied(1000, value) for value in range(250)], copied(600 * MIB, 7)
    with receiver() as ask:
        # The stand-in's driver has a file for each chunk until it is mapped.
        ask("limit files", 400 if stand_in else 200)
        assert [ask("hold", it)[-1] for it in tensors] == [{value} for value in range(250)]
        assert ask("hold", large)[-1] == {7}


@pytest.mark.gpu
@on_any_driver
def test_tensors_of_pytorchs_own_allocator_can_be_received_and_sent():
    with receiver(is_on_cuvmm=False) as ask:
        theirs = ask("make", (MIB, 6))
        with torch.cuda.use_mem_pool(torch.cuda.MemPool(no_split=True)):
            own = copied(MIB, 3)
        assert (values(theirs), ask("hold", own)) == ({6}, [{6}, {3}])
        del theirs


@on_any_driver
def test_a_tensor_that_cannot_be_sent_is_refused_with_what_to_do():
    cuvmm.configure("exportable:false")
    with pytest.raises(RuntimeError, match=r"exportable:true.*CPU tensor"):
        empty(MIB).untyped_storage()._share_cuda_()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@on_any_driver
def test_another_user_gets_nothing_even_with_the_handle():
    def answer():
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.connect(b"\0cuvmm-" + name)
            try:
                link.send(b"1 lease %b " % secret)
                return link.recv(4096)
            except ConnectionError:
                return b""

    tensor = empty(MIB)
    _, name, secret = tensor.untyped_storage()._share_cuda_()[1].split()
    assert answer().startswith(b"1 ok cuvmm-export")
    if (child := os.fork()) == 0:
        os.setuid(NOBODY)
        os._exit(len(answer()))
    assert os.waitpid(child, 0)[1] == 0
