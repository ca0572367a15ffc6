# The tests that need real verbs. They run against soft-RoCE devices in a virtual machine that has
# no network, and need Debian's busybox-static, ibverbs-providers, iproute2, perftest and
# qemu-system-x86. The guest's kernel is unpacked into build/, and never installed.
.PHONY: test-rdma

test-rdma: $(ENVIRONMENT) build/rdma/initrd
	$(PYTHON) -m pytest -o 'python_files=on_*.py' tests/rdma $(ARGS)

build/rdma/initrd: tests/rdma/make_initrd.sh tests/rdma/init.sh
	tests/rdma/make_initrd.sh $(@D)
