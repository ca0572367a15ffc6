from tests.rdma.guest import main

main()
