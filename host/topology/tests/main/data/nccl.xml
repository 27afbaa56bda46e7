<system version="1">
  <cpu numaid="0" affinity="00000001,0000000f">
    <pci busid="0000:11:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:13:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="80">
          <nvlink target="0000:c0:00.0" count="2" tclass="0x068000"/>
          <nvlink target="0000:c1:00.0" count="2" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:14:00.0" class="0x020700" link_speed="Unknown" link_width="0">
        <nic><net name="mlx5_0"/></nic>
      </pci>
    </pci>
    <pci busid="0000:23:00.0" class="0x030200" link_speed="" link_width="0">
      <gpu dev="1" sm="80"><nvlink target="0000:c0:00.0" count="6" tclass="0x068000"/></gpu>
    </pci>
  </cpu>
  <cpu numaid="-1"><pci busid="0000:81:00.0" class="0x020700"/></cpu>
</system>
